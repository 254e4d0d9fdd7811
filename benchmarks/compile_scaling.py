"""How `npu`'s compile time grows with wide and with long graphs.

    python benchmarks/compile_scaling.py [--graphs sum concat ...] [--sizes 20 80 300]
        [--set KEY=VALUE ...]

A graph has about as many convolutions as its size. Their input has 16 channels of 32 x 32 in
float32, so the default buffer holds eight such tensors.
"""

import argparse
import sys
import tempfile
from collections.abc import Callable
from functools import partial, reduce
from pathlib import Path

import onnx
from npu_runs import compile_and_run

sys.path.insert(0, str(Path(__file__).parent.parent / "examples"))
from networks import Graph

CHANNELS, SIDE = 16, 32


def _conv(g: Graph, x: str, c: int = CHANNELS, k: int = CHANNELS) -> str:
    return g.op("Relu", g.op("Conv", x, g.parameter([k, c, 3, 3]), pads=[1] * 4))


def _sum(g: Graph, x: str, size: int) -> list[str]:
    return [g.op("Sum", *(_conv(g, x) for _ in range(size)))]


def _adds(g: Graph, x: str, size: int) -> list[str]:
    return [reduce(partial(g.op, "Add"), (_conv(g, x) for _ in range(size)))]


def _tree(g: Graph, x: str, size: int) -> list[str]:
    if size == 1:
        return [_conv(g, x)]
    return [g.op("Add", *_tree(g, x, size // 2), *_tree(g, x, size - size // 2))]


def _concat(g: Graph, x: str, size: int) -> list[str]:
    whole = g.op("Concat", *(_conv(g, x, k=4) for _ in range(size)), axis=1)
    return [_conv(g, whole, 4 * size)]


def _fan(g: Graph, x: str, size: int) -> list[str]:
    return [_conv(g, _conv(g, x)) for _ in range(size // 2)]


def _chain(g: Graph, x: str, size: int) -> list[str]:
    return [reduce(lambda y, _: _conv(g, y), range(size), x)]


def _unlike(g: Graph, x: str, size: int) -> list[str]:
    """A chain in which hardly two layers are alike."""
    c = CHANNELS
    for k in g.random.integers(8, 48, size).tolist():
        x, c = _conv(g, x, c, k), k
    return [x]


def _residual(g: Graph, x: str, size: int) -> list[str]:
    return [reduce(lambda y, _: g.op("Add", y, _conv(g, _conv(g, y))), range(size // 2), x)]


def _skips(g: Graph, x: str, size: int) -> list[str]:
    """Each layer adds the result of a random earlier one."""
    made = [x]
    for _ in range(size):
        made.append(g.op("Add", _conv(g, made[-1]), made[g.random.integers(len(made))]))
    return made[-1:]


GRAPHS: dict[str, Callable[[Graph, str, int], list[str]]] = {
    each.__name__[1:]: each
    for each in (_sum, _adds, _tree, _concat, _fan, _chain, _unlike, _residual, _skips)
}


def build(name: str, size: int) -> onnx.ModelProto:
    g = Graph()
    return g.model(*GRAPHS[name](g, g.input("x", [1, CHANNELS, SIDE, SIDE]), size))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--graphs", nargs="+", default=list(GRAPHS), choices=GRAPHS)
    parser.add_argument("--sizes", nargs="+", type=int, default=[20, 80, 300])
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    arguments = parser.parse_args()
    settings = dict(word.split("=", 1) for word in arguments.set)
    headings = ["Graph", *(f"{size}: CPU s, gap" for size in arguments.sizes)]
    print(f"| {' | '.join(headings)} |\n" + "|---" * len(headings) + "|", flush=True)
    for name in arguments.graphs:
        cells = [name]
        for size in arguments.sizes:
            with tempfile.TemporaryDirectory() as folder:
                report, _, seconds = compile_and_run(
                    build(name, size), Path(folder), settings, False
                )
            cells.append(f"{seconds.total():.1f}, {report['gap']:.1%}")
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
