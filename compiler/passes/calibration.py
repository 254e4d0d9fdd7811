"""Runs an `nn` function on calibration data, and records how large its values get."""

import logging
import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from math import prod

import numpy as np
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import ReturnOp
from xdsl.ir import SSAValue
from xdsl.utils.exceptions import PassFailedException

from accc.dialects import nn, program
from accc.dialects.attributes import format_of, shape_of
from accc.dialects.weights import Weights
from accc.runtime.artifact import TensorSpec
from accc.runtime.data import Data, random_inputs, read_data
from accc.runtime.formats import FLOATS, Array

_LOG = logging.getLogger(__name__)

MOST_SAMPLES = 256
# Seeded inputs are only a stand-in, so a large model gets few. `accc run` counts its seeds from 0.
_SEEDED_WORK = 2_000_000_000
_SEEDED_RUNS = range(2, 33)
_FIRST_SEED = 1 << 40

# A magnitude's bin is the exponent and the first four mantissa bits of its float32.
_SHIFT = 19
_BINS = 255 << 23 - _SHIFT
_EDGES = (np.arange(_BINS, dtype=np.uint32) << _SHIFT).view(np.float32).astype(np.float64)
_CENTRES = _EDGES * (1 + 1 / 48)
_LARGEST = 3e38


@dataclass
class Distribution:
    """A histogram of magnitudes. NaN is left out, and an infinity counts as the largest float."""

    counts: Array = field(default_factory=lambda: np.zeros(_BINS, np.int64))
    largest: float = 0.0

    @staticmethod
    def of(x: Array) -> "Distribution":
        distribution = Distribution()
        distribution.observe(x)
        return distribution

    def observe(self, x: Array) -> None:
        with np.errstate(over="ignore"):
            sizes = np.abs(np.asarray(x, np.float32)).ravel()
        if not sizes.max() <= _LARGEST:
            sizes = np.minimum(sizes[~np.isnan(sizes)], np.float32(_LARGEST))
        self.counts += np.bincount(sizes.view(np.uint32) >> _SHIFT, minlength=_BINS)
        self.largest = max(self.largest, float(sizes.max(initial=0)))

    def __add__(self, other: "Distribution") -> "Distribution":
        return Distribution(self.counts + other.counts, max(self.largest, other.largest))

    def below(self, limit: float) -> "Distribution":
        counts = np.where(limit > _EDGES, self.counts, 0)
        seen = _CENTRES[counts > 0].max(initial=0)
        return self if self.largest < limit else Distribution(counts, float(seen))

    @property
    def headroom(self) -> float:
        """A margin for the values to come: the fewer were seen, the wider."""
        return 1 + min(4 / max(float(self.counts[1:].sum()), 1) ** 0.5, 0.5)

    def sample(self, per_bin: int = 16) -> tuple[Array, Array]:
        """Magnitudes that stand for all, rare ones included, and how many each stands for."""
        used = np.flatnonzero(self.counts[1:]) + 1
        spread = np.random.default_rng(0).random((len(used), per_bin))
        sizes = ((used[:, None] + spread) * (1 << _SHIFT)).astype(np.uint32).view(np.float32)
        return np.minimum(sizes, np.float32(self.largest)), self.counts[used, None] / per_bin

    def clip(self, levels: int) -> float:
        """The range at which `levels` equal steps have the least squared error."""
        used = np.flatnonzero(self.counts)
        sizes = np.minimum(_CENTRES[used], self.largest)
        ranges = self.largest * 2.0 ** (-np.arange(64)[:, None] / 8)
        inside = np.minimum(np.square(ranges / levels) / 12, np.square(sizes))
        errors = np.where(sizes > ranges, np.square(sizes - ranges) + inside, inside)
        return float(ranges[np.argmin(errors @ self.counts[used]), 0])


def input_specs(module: ModuleOp) -> list[TensorSpec]:
    function = program.main_function(module)
    names = program.from_attribute(function.attributes.get(program.INPUTS))
    return [
        TensorSpec(names[i] if names else f"input{i}", shape_of(x), format_of(x))
        for i, x in enumerate(function.args)
    ]


def tensor_ops(module: ModuleOp) -> list[nn.TensorOp]:
    """The ops of a function that the host executor can run whole."""
    ops = list(program.main_block(module).ops)
    for op in ops:
        if not isinstance(op, nn.TensorOp | nn.WeightOp | ReturnOp):
            raise PassFailedException(f"cannot find the range of values across {op.name}")
    return [op for op in ops if isinstance(op, nn.TensorOp)]


def calibrate(
    module: ModuleOp, weights: Weights, path: str | os.PathLike[str] | None
) -> dict[SSAValue, Distribution]:
    """The values of each float tensor but the weights, on a data file or else on seeded inputs."""
    specs = input_specs(module)
    if path is None:
        return observe(module, weights, _seeded(specs, work_of(module)))
    return observe(module, weights, read_calibration(path, specs).feeds(specs))


def observe(
    module: ModuleOp, weights: Weights, feeds: Iterable[Mapping[str, Array]]
) -> dict[SSAValue, Distribution]:
    """`calibrate`, on given inputs, which are in the function's order."""
    block, ops = program.main_block(module), tensor_ops(module)
    hosts = [op.to_host() for op in ops]
    last_use = {x: op for op in ops for x in op.operands}
    constants = {x: c for x in last_use if (c := weights.constant(x)) is not None}
    seen: dict[SSAValue, Distribution] = defaultdict(Distribution)
    for feed in feeds:
        values = constants | dict(zip(block.args, feed.values(), strict=True))
        for x in block.args:
            if format_of(x) in FLOATS:
                seen[x].observe(values[x])
        for op, host in zip(ops, hosts, strict=True):
            values[op.result] = host(*(values[x] for x in op.operands))
            if host.format in FLOATS:
                seen[op.result].observe(values[op.result])
            for operand in set(op.operands):
                if last_use[operand] is op:
                    del values[operand]
    return dict(seen)


def _seeded(specs: Sequence[TensorSpec], work: int) -> Iterator[dict[str, Array]]:
    _LOG.warning(
        "the scales come from seeded random inputs, and may not suit real ones; "
        "give --calibrate DATA.npz"
    )
    runs = min(max(_SEEDED_WORK // max(work, 1), _SEEDED_RUNS.start), _SEEDED_RUNS[-1])
    return (random_inputs(specs, _FIRST_SEED + i) for i in range(runs))


def read_calibration(path: str | os.PathLike[str], specs: Sequence[TensorSpec]) -> Data:
    data = read_data(path, specs)
    if len(data) > MOST_SAMPLES:
        _LOG.info(f"calibrating on {MOST_SAMPLES} of the {len(data):,} samples, drawn with a seed")
    return data.drawn(MOST_SAMPLES)


def work_of(module: ModuleOp) -> int:
    """What one run costs the host, in about multiply-accumulates."""
    return sum(op.macs + 50 * prod(shape_of(op.result)) for op in tensor_ops(module))
