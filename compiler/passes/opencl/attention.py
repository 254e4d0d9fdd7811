"""Tiles attention so that each work-item owns some queries, and walks the keys on its own.

A CPU's vectors run along the queries. The softmax then needs no step across lanes, and each
element of the keys and values is broadcast to all of them.
"""

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace

from xdsl.ir import SSAValue

from accc.dialects import looptree as lt
from accc.dialects.attributes import IntAttr, format_of
from accc.dialects.looptree.attention import OnlineSoftmax, skipping
from accc.dialects.looptree.operator import NestBuilder, Operator, in_registers, register_buffer
from accc.runtime.integers import ceil_div
from accc.targets.opencl.device import Device

# Below this many queries, the scores are small and most lanes would idle.
LEAST_QUERIES = 8
_GPU_THREADS = 64


@dataclass(frozen=True)
class Tiling:
    """A work-item has `rows` queries, and meets `keys` keys between two updates of its softmax.

    The products keep `held` keys, or columns of the values, in registers, and take `depth` steps
    of their sums in an iteration of a loop of the kind `inner`.
    """

    threads: int
    lanes: int
    rows: int
    keys: int
    held: int
    depth: int
    inner: str | None

    @staticmethod
    def of(operator: Operator, device: Device) -> "Tiling":
        if not device.is_cpu:  # only an unrolled loop leaves the sums in registers
            return Tiling(min(_GPU_THREADS, device.max_threads), 1, 1, 8, 8, 4, "unrolled")
        lanes = device.lanes if operator.accumulator == "float32" else 1
        vectors = min(2, ceil_div(operator.dims["i"], lanes))
        return Tiling(1, lanes, vectors * lanes, 32, 8 if lanes == 16 else 4, 1, None)


class _Softmax(OnlineSoftmax):
    """With the queries as the last axis of its buffers, and loops around its products."""

    def __init__(self, b: NestBuilder, tiling: Tiling) -> None:
        self._tiling = tiling
        super().__init__(b, "registers")

    def buffer(self, hint: str, *columns: str, format: str = "") -> SSAValue:
        over = [*self._rows[:-1], *columns, "i"]
        return self._b.buffer(over, self._level, format or self._format, hint)

    def loaded(self, view: SSAValue, *columns: str) -> SSAValue:
        """A copy of a view in the working format, for which the loop stays rolled on a CPU."""
        b, tile = self._b, self.buffer(f"{view.name_hint}_tile", *columns)
        with b.loop(columns[0], self._tiling.depth, self._tiling.inner):
            self.map(lambda x: x, [in_registers(b, view)], tile)
        return tile

    def product(self, queries: SSAValue, keys: SSAValue, unit: str | None) -> SSAValue:
        scores = self.buffer("scores", "j")
        with self._b.loop("j", self._tiling.held, self._tiling.inner):
            part = self.filled("products", 0, "j")
            self._multiply("d", queries, keys, part)
            self._b.copy(part, scores)
        return scores

    def add(self, weights: SSAValue, values: SSAValue, unit: str | None = None) -> None:
        b = self._b
        with b.loop("e", self._tiling.held, self._tiling.inner):
            part = b.copy(self.sums, self.buffer("part", "e"))
            self._multiply("j", weights, values, part)
            b.copy(part, self.sums)

    def _multiply(self, dim: str, held: SSAValue, view: SSAValue, target: SSAValue) -> None:
        b, tiling = self._b, self._tiling
        with b.loop(dim, tiling.depth if dim == "d" else 1, tiling.inner):
            b.add(lt.ContractOp.make(inputs=[held, in_registers(b, view)], target=target))


def build(operator: Operator, device: Device) -> lt.NestOp:
    tiling = Tiling.of(operator, device)
    outer = {dim: n for dim, n in operator.dims.items() if dim not in "ie"}
    dims = {**outer, "e": operator.dims["e"], "i": operator.dims["i"]}
    b = NestBuilder(replace(operator, dims=dims), tiling.threads)
    if tiling.lanes > 1:
        b.nest.lanes = IntAttr(tiling.lanes)
    queries, keys, values, *operands = b.inputs
    with ExitStack() as loops:
        for dim in outer:
            loops.enter_context(b.loop(dim, 1, "grid"))
        loops.enter_context(b.loop("i", tiling.threads * tiling.rows, "grid"))
        loops.enter_context(b.loop("i", tiling.rows, "thread"))
        softmax = _Softmax(b, tiling)
        queries = softmax.loaded(queries, "d")
        with b.loop("j", tiling.keys, conditions=skipping(operator)):
            softmax.add(softmax.weights(queries, keys, _staged(b, operands, tiling)), values)
        with b.loop("e", tiling.depth, tiling.inner):
            extras = [in_registers(b, view) for view in b.epilogue_operands]
            softmax.finish(extras, result := register_buffer(b, b.output))
            b.copy(result, b.output)
    return b.nest


def _staged(b: NestBuilder, views: Sequence[SSAValue], tiling: Tiling) -> list[SSAValue]:
    tiles = []
    for view in views:
        over = [dim for dim in (*b.operator.dims, "j") if dim in lt.tile_op(view).used_dims]
        over.sort(key=lambda dim: dim == "i")
        tiles.append(b.buffer(over, "registers", format_of(view), f"{view.name_hint}_tile"))
        with b.loop("j", 1, tiling.inner):
            b.copy(view, tiles[-1])
    return tiles
