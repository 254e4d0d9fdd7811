"""Fits the constants of the CUDA kernels' estimates to measurements, and says how well they choose.

    python benchmarks/gpu_fit.py measure TIMES.jsonl [--sets dense sparse] [--seconds 100]
    python benchmarks/gpu_fit.py fit TIMES.jsonl

Measuring needs a GPU, and adds to the file. It times promising and random configurations of layers
of common networks and of seeded random layers. Fitting needs none. It prints the constants, as
the files in `compiler/targets/cuda/costs/` hold them, and the time of the configuration with the
best estimate over the best measured one, for layers that were left out of the fit as well.
"""

import argparse
import fcntl
import json
import signal
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, replace
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
from scipy.optimize import least_squares

import accc
from accc.dialects.looptree.contraction import matrix_roles
from accc.dialects.looptree.operator import Operator
from accc.driver.workers import Paths, open_workers
from accc.passes.cuda import attention, blocked, families, few_rows, hopper, tiled
from accc.passes.cuda.family import CYCLES_PER_SECOND, Candidate
from accc.passes.cuda.matrix import Sizes, as_matrix
from accc.passes.cuda.tile_gpu import TileGpuPass
from accc.targets.cuda.costs import costs_of
from accc.targets.cuda.gpu import Gpu
from accc.targets.cuda.planes import Plane

sys.path.insert(0, str(Path(__file__).parent.parent / "examples"))
from layers import Attention, Conv

GPU = Gpu("sm_90a")
FAMILIES = {"hopper": hopper, "tiled": tiled, "few_rows": few_rows, "blocked": blocked}
# Channels, filters, size, kernel and stride.
COMMON = [
    (64, 64, 56, 3, 1), (256, 256, 14, 3, 1), (512, 512, 7, 3, 1), (128, 128, 28, 3, 1),
    (256, 64, 56, 1, 1), (64, 256, 56, 1, 1), (1024, 256, 14, 1, 1), (256, 1024, 14, 1, 1),
    (512, 2048, 7, 1, 1), (2048, 512, 7, 1, 1), (128, 512, 28, 1, 1), (512, 1024, 28, 1, 2),
    (3, 64, 224, 7, 2), (96, 256, 27, 5, 1), (24, 144, 56, 1, 1), (576, 96, 14, 1, 1),
]  # fmt: skip
PRUNED = [
    (256, 384, 13, 3),
    (96, 128, 28, 3),
    (64, 64, 56, 3),
    (128, 128, 28, 3),
    (256, 256, 14, 3),
    (1024, 256, 14, 1),
    (512, 512, 7, 3),
    (128, 128, 56, 3, 2),
    (32, 96, 28, 5),
    (112, 224, 14, 3),
    (128, 512, 28, 1),
]
POINTWISE = [
    (512, 256, 28), (1024, 512, 14), (256, 1024, 14), (2048, 512, 7), (512, 128, 28),
    (256, 128, 56), (512, 160, 13), (256, 128, 27), (768, 384, 17),
]  # fmt: skip
STRIDED = [(256, 256, 28, 3, 2), (512, 512, 14, 3, 2), (3, 64, 224, 7, 2), (48, 96, 40, 5, 2)]
# Inputs, outputs, batch and zeros.
CONNECTED = [
    (4096, 2048, 1, 0.9), (2048, 1000, 1, 0.9), (768, 3072, 4, 0.8), (4096, 1000, 16, 0.9),
    (512, 300, 2, 0.7), (9216, 512, 8, 0.95), (2048, 1000, 64, 0.9), (1024, 1024, 32, 0.95),
    (9216, 4096, 64, 0.9), (4096, 4096, 64, 0.9), (3072, 768, 48, 0.8),
]  # fmt: skip
DEPTHWISE = [(144, 56, 1), (96, 112, 2), (384, 14, 1), (960, 7, 1)]
ATTENTION = [
    Attention(32, 12, 197, 64), Attention(16, 12, 512, 64), Attention(4, 8, 1500, 64),
    Attention(4, 12, 1024, 64, True), Attention(2, 16, 4096, 128, True), Attention(1, 12, 128, 64),
    Attention(1, 9, 2048, 64, True, shared=3), Attention(512, 3, 49, 32, mask="bias"),
    Attention(8, 8, 512, 64, mask="bias"), Attention(8, 8, 1024, 128), Attention(32, 12, 128, 32),
    Attention(1, 32, 1, 128, keys=4096, shared=4), Attention(2, 4, 1024, 256, True),
]  # fmt: skip


@dataclass(frozen=True)
class Layer:
    conv: Conv | Attention
    precision: str = "float16"
    sparse: str = "never"
    residual: bool = False
    last: bool = False  # dense layers always have their channels last
    arch: str = "sm_90a"

    def compile(
        self, folder: Path, choose: Callable[[Operator, list[Candidate]], Candidate]
    ) -> Any:
        listed = families.candidates

        def one(operator: Operator, *rest: Any) -> list[Candidate]:
            found = listed(operator, *rest)
            return [choose(operator, found)] if operator.function else found

        dtype = self.precision if self.precision in ("float16", "int8") else "float32"
        model = self.conv.model(dtype, self.last or self.sparse == "never", *[True] * self.residual)
        precision = "float16" if dtype == "int8" else self.precision  # the model is quantised
        settings = {"precision": precision, "sparse": self.sparse, "arch": self.arch}
        untuned = mock.patch.object(TileGpuPass, "task_of", lambda *_: None)
        with untuned, mock.patch.object(families, "candidates", one):
            return accc.compile(model, folder, "cuda", settings)


def random_layers(count: int, seed: int) -> Iterator[Conv]:
    random = np.random.default_rng(seed)
    while count:
        channels, filters = (int(2 ** random.uniform(2, 7)) * 8 for _ in range(2))
        size, kernel = int(2 ** random.uniform(2.7, 6.3)), int(random.choice([1, 1, 3, 3, 5]))
        batch, stride = int(random.choice([1, 2, 8, 16, 32])), int(random.choice([1, 1, 1, 2]))
        if 2e7 < batch * (size * kernel / stride) ** 2 * channels * filters < 2e10:
            count -= 1
            yield Conv(channels, filters, size, kernel, stride, pad=kernel // 2, batch=batch)


def small_layers(count: int, seed: int) -> list[Layer]:
    """Pruned layers of few positions, where TILED competes."""
    few = (x for x in random_layers(10 * count, seed) if x.batch * (x.size / x.stride) ** 2 < 2500)
    return [
        Layer(replace(x, zeros=(0.9, 0.8, 0.95)[i % 3]), "float32", "tiled", i % 5 == 0, i % 2 == 1)
        for i, x in enumerate(islice(few, count))
    ]


def layers_of(name: str) -> list[Layer]:
    common = [Conv(*x, pad=x[3] // 2, batch=batch) for batch in (64, 1) for x in COMMON]
    pruned = [Conv(*x, pad=x[3] // 2, batch=64, zeros=0.9) for x in PRUNED]
    others = [replace(x, zeros=(0.8, 0.95, 0.9)[i % 3]) for i, x in enumerate(random_layers(24, 2))]
    others = [x for x in others if x.weights().size < 1e6]
    large = [replace(x, batch=max(x.batch, 16)) for x in others if x.kernel > 1]
    products = [Conv(c, k, 16, 1, batch=32) for c, k in ((768, 2304), (3072, 768), (1024, 4096))]
    extra = *random_layers(8, 3), *random_layers(8, 13)
    return {
        "dense": [Layer(x, residual=x.filters == 4 * x.channels) for x in common],
        "residual": [Layer(x, residual=True) for x in common[:16] if x.filters == 4 * x.channels],
        "random": [Layer(x, residual=i % 3 == 0) for i, x in enumerate(random_layers(16, 0))],
        "unseen": [Layer(x, residual=i % 4 == 0) for i, x in enumerate(random_layers(12, 7))],
        "float32": [
            Layer(x, "float32") for x in (*common[:16], *common[16::2], *random_layers(8, 1))
        ],
        "residual32": [
            Layer(x, "float32", residual=True)
            for x in (*(x for x in common if x.filters == 4 * x.channels), *extra)
        ],
        "unseen32": [Layer(x, "float32") for x in random_layers(12, 11)],
        "unseen_residual32": [
            Layer(replace(x, batch=2 * x.batch), "float32", residual=True)
            for x in random_layers(12, 17)
        ],
        "int8": [
            Layer(x, "int8", residual=x.filters == 4 * x.channels)
            for x in (*common[:16], *common[16::2], *products, *random_layers(12, 23))
        ],
        "attention": [Layer(x) for x in ATTENTION],
        "attention_mma": [
            *(Layer(x, arch="sm_80") for x in ATTENTION[:6]),
            *(Layer(x, "float32") for x in ATTENTION[1:6:2]),
        ],
        "depthwise": [
            Layer(Conv(c, c, size, 3, stride, groups=c, pad=1, batch=batch))
            for c, size, stride in DEPTHWISE
            for batch in (64, 1)
        ],
        "blocked": [
            *(Layer(x, "float32", "blocked") for x in (*pruned[:6], *large[::2])),
            *(Layer(x, "float32", "blocked", last=True) for x in (*pruned, *large[1::2])),
        ],
        "pointwise": [
            Layer(Conv(*x, 1, batch=64, zeros=0.9), "float32", "blocked", last=True)
            for x in POINTWISE
        ],
        "strided": [
            Layer(Conv(*x, pad=x[3] // 2, batch=batch, zeros=0.9), "float32", "blocked", last=last)
            for x in STRIDED
            for batch, last in ((64, x[0] > 3), (8, False))
        ],
        "tiled": [
            Layer(x, "float32", "tiled")
            for x in (*(replace(x, batch=1) for x in pruned), *pruned[4:6], *others[:8])
        ],
        "small": small_layers(24, 5),
        "unseen_small": small_layers(12, 19),
        "connected": [
            Layer(Conv(c, k, 1, 1, batch=batch, zeros=zeros), "float32", "tiled", last=True)
            for c, k, batch, zeros in CONNECTED
        ],
    }[name]


def pick(found: list[Candidate], rank: int) -> Candidate:
    """The best few by estimate, and then others at random, the promising ones more often."""
    noise = np.random.default_rng(0).gumbel(size=len(found))
    order = np.argsort(np.log([x.cycles for x in found]) * 5 - noise)
    ranked = list(dict.fromkeys([0, 1, *order.tolist()]))[: len(found)]
    if rank >= len(ranked):
        raise StopIteration
    return found[ranked[rank]]


@lru_cache(maxsize=4)
def _input(shape: tuple[int, ...], dtype: str) -> Any:
    import cupy

    return cupy.random.default_rng(0).standard_normal(shape, "float32").astype(dtype)


def measure_one(paths: Paths, task: tuple[Layer, int, float]) -> dict[str, Any] | None:
    layer, rank, deadline = task
    if time.time() > deadline:
        return None
    chosen: list[Candidate] = []

    def choose(_: Operator, found: list[Candidate]) -> Candidate:
        chosen.append(pick(found, rank))
        return chosen[-1]

    with tempfile.TemporaryDirectory() as folder, paths["lock"].open() as lock:
        try:
            layer.compile(Path(folder), choose)
        except StopIteration:
            return None
        except accc.Error as error:
            return {"lost": str(error)[-200:]}
        import cupy

        cupy.cuda.runtime.free(0)  # making a context is slow, and disturbs no measurement
        fcntl.flock(lock, fcntl.LOCK_EX)
        session: Any = accc.runtime.load(folder)
        signal.alarm(5)  # a kernel that hangs ends its worker
        inputs = {x.name: _input(tuple(x.shape), x.dtype) for x in session.get_inputs()}
        output = session.run(None, inputs)[0].astype("float32").ravel()
        digest = float(abs(output[::7]).sum())
        whole = isinstance(layer.conv, Attention)
        seconds = session._program_seconds() if whole else session._kernel_seconds()[-1]
        del session
        signal.alarm(0)
    return {
        "layer": asdict(layer),
        "config": chosen[-1].config,
        "rank": rank,
        "seconds": seconds,
        "digest": digest,
    }


def measure(arguments: argparse.Namespace) -> None:
    deadline, layers = (
        time.time() + arguments.seconds,
        [x for s in arguments.sets for x in layers_of(s)],
    )
    tasks = [
        (x, rank, deadline) for rank in range(arguments.first, arguments.ranks) for x in layers
    ]
    arguments.times.touch()
    with open_workers() as workers, arguments.times.open("a") as file:
        for number, row in workers.map(
            measure_one, tasks, {"lock": arguments.times}, lambda why: {"lost": why}
        ):
            if row and "lost" in row:
                print("lost:", tasks[number][:2], row["lost"], flush=True)
            elif row:
                print(json.dumps(row), file=file, flush=True)


@dataclass(frozen=True)
class Timed:
    """A layer's measured configurations of one family, and their estimates for any constants."""

    layer: Layer
    family: Any
    costs: Any
    cycles: Any
    estimate: Callable[[Any], Any]


def timed(layer: Layer, rows: list[dict[str, Any]]) -> Iterator[Timed]:
    class Found(Exception):
        pass

    def stop(operator: Operator, found: list[Candidate]) -> Candidate:
        raise Found(operator)

    try:
        layer.compile(Path(tempfile.gettempdir(), "unused"), stop)
    except Found as found:
        (operator,) = found.args
    digest = np.median([row["digest"] for row in rows])
    for row in rows:
        if not abs(row["digest"] - digest) <= 1e-3 * digest:
            print("WRONG", layer, row["config"])
    if operator.softmax:
        operator, gpu = attention.with_shared_keys(operator), Gpu(layer.arch)
        tiles, costs = [attention.Tile.of(x["config"]) for x in rows], costs_of(GPU)
        yield Timed(
            layer,
            attention,
            costs.attention if tiles[0].unit == "wgmma" else costs.attention_mma,
            np.array([x["seconds"] for x in rows]) * CYCLES_PER_SECOND,
            lambda c: np.array([attention.cycles(x, operator, gpu, c) for x in tiles]),
        )
    if (roles := matrix_roles(operator)) is None:
        return
    matrix = as_matrix(operator, roles, None if layer.sparse == "never" else roles.depth)
    sizes = Sizes.of(matrix)
    density = np.count_nonzero(layer.conv.weights()) / (sizes.g * sizes.n * sizes.t * sizes.k)
    plane = Plane.of(matrix.inputs[0], matrix.extents, layer.sparse == "tiled")

    def estimate(family: Any, config: dict[str, Any], costs: Any) -> float:
        if family is hopper:
            tile = hopper.Tile.of(config)
            return hopper.cycles(tile, sizes, GPU, costs)
        if family is few_rows:
            return few_rows.cycles(config, sizes, density, GPU, costs)
        return family.cycles(config, sizes, plane, density, GPU, costs)

    for name, family in FAMILIES.items():
        if own := [x for x in rows if x["config"]["kernel"] == name]:
            unit = own[0]["config"].get("unit")
            yield Timed(
                layer,
                family,
                hopper.costs_for(unit, GPU) if family is hopper else getattr(costs_of(GPU), name),
                np.array([x["seconds"] for x in own]) * CYCLES_PER_SECOND,
                lambda c, f=family, own=own: np.array([estimate(f, x["config"], c) for x in own]),
            )


def fitted(layers: list[Timed], start: Any) -> Any:
    """Least squares of the logarithms. An error that a whole layer shares counts for less."""
    names, first = list(asdict(start)), np.array(list(asdict(start).values()), float)

    def constants(x: Any) -> Any:
        return replace(start, **dict(zip(names, first * np.exp(x), strict=True)))

    def errors(x: Any) -> Any:
        costs, parts = constants(x), [0.06 * x]
        for each in layers:
            error = np.log(each.estimate(costs) / each.cycles)
            parts.append((error - 0.5 * error.mean()) * each.cycles.min() / each.cycles)
        return np.concatenate(parts)

    return constants(
        least_squares(errors, np.zeros(len(names)), loss="soft_l1", f_scale=0.1, max_nfev=25).x
    )


def regrets(layers: list[Timed], costs: Any) -> Any:
    return np.array([x.cycles[x.estimate(costs).argmin()] / x.cycles.min() for x in layers])


def read_times(path: Path) -> dict[Layer, list[dict[str, Any]]]:
    rows = defaultdict(list)
    for row in map(json.loads, path.read_text().splitlines()):
        kind = Attention if "heads" in row["layer"]["conv"] else Conv
        rows[Layer(**row["layer"] | {"conv": kind(**row["layer"]["conv"])})].append(row)
    return rows


def fit(arguments: argparse.Namespace) -> None:
    found = [x for layer, rows in read_times(arguments.times).items() for x in timed(layer, rows)]
    for start in dict.fromkeys(x.costs for x in found):
        if len(layers := [x for x in found if x.costs == start]) < 2:
            continue
        print(layers[0].family.__name__, layers[0].layer.precision)
        halves = layers[::2], layers[1::2]
        held = np.concatenate([regrets(b, fitted(a, start)) for a, b in (halves, halves[::-1])])
        costs = fitted(layers, start)
        print("".join(f"{k} = {v:.3g}\n" for k, v in asdict(costs).items()), end="")
        errors = np.concatenate([np.log(x.estimate(costs) / x.cycles) for x in layers])
        print(f"{len(errors)} times of {len(layers)} layers, mean error {abs(errors).mean():.1%}")
        for label, each in (
            ("shipped", regrets(layers, start)),
            ("fitted", regrets(layers, costs)),
            ("held out", held),
        ):
            mean = np.exp(np.log(each).mean())
            print(f"{label}: the choice takes {mean:.3f} of the best, at most {each.max():.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=["measure", "fit"])
    parser.add_argument("times", type=Path)
    parser.add_argument(
        "--sets",
        nargs="+",
        default=["dense", "random", "float32", "residual32", "tiled", "small", "blocked"],
    )
    parser.add_argument(
        "--first", type=int, default=0, help="skip each layer's first configurations"
    )
    parser.add_argument("--ranks", type=int, default=24, help="configurations of each layer")
    parser.add_argument("--seconds", type=float, default=100)
    arguments = parser.parse_args()
    (measure if arguments.action == "measure" else fit)(arguments)


if __name__ == "__main__":
    import gpu_fit  # workers find its functions under this name

    gpu_fit.main()
