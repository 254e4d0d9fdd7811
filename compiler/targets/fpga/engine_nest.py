"""A layer on the systolic engine as a looptree, and the way back from that tree."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

from xdsl.ir import Block, Operation, Region, SSAValue
from xdsl.utils.exceptions import PassFailedException

from accc.dialects import looptree as lt
from accc.dialects import program
from accc.dialects.attributes import IntAttr, element_type, format_of
from accc.dialects.looptree.operator import (
    MAC,
    Access,
    NestBuilder,
    Operator,
    access_of,
    in_registers,
)
from accc.dialects.nn.scalar import to_body
from accc.scheduling.fpga.engine import CHANNEL_DEPTH, Tiling
from accc.targets.fpga.products import engine_format

SYSTOLIC = "systolic"
LOCAL = "local"
_PIPELINED = "pipelined"


@dataclass(frozen=True)
class EngineLayer:
    """A product over `g`, `m`, `n` and `k`, on an array of this shape."""

    product: Operator
    rows: int
    columns: int
    lanes: int
    tiling: Tiling

    @property
    def kept(self) -> int | None:
        """The operand that stays on chip through the inner loop, if a tile holds all of `k`."""
        whole = self.tiling.k * self.lanes >= self.product.extents["k"]
        return int(self.tiling.n_outer) if whole else None


def is_per_column(extra: Access) -> bool:
    """Whether the epilogue can load an operand once for a tile, as it does a bias."""
    return "n" in extra.dims and "m" not in extra.dims


def build(layer: EngineLayer) -> lt.NestOp:
    return _Builder(layer).build()


class _Builder:
    """Four tasks: a loader for each operand, the array, and the epilogue that stores results."""

    def __init__(self, layer: EngineLayer) -> None:
        self.layer, self.b = layer, NestBuilder(layer.product)
        self.steps = {"m": layer.tiling.m, "n": layer.tiling.n, "k": layer.tiling.k * layer.lanes}
        self.outer, self.inner = "nm" if layer.tiling.n_outer else "mn"

    def build(self) -> lt.NestOp:
        b, sums = self.b, self.layer.product.accumulator
        self.feeds = [self._channel(format_of(x), f"{x.name_hint}_words") for x in b.inputs]
        self.results = self._channel(sums, "results")
        tasks = self._tasks(4)
        for operand in (0, 1):
            with b.inside(tasks[operand]):
                self._load(operand)
        with b.inside(tasks[2]):
            self._multiply()
        with b.inside(tasks[3]):
            self._store()
        return b.nest

    def _channel(self, format: str, hint: str) -> SSAValue:
        type = lt.ChannelType(element_type(format))
        channel = self.b.add(lt.ChannelOp.make([type], depth=CHANNEL_DEPTH)).result
        channel.name_hint = hint
        return channel

    def _tasks(self, count: int) -> list[Region]:
        regions = [Region(Block()) for _ in range(count)]
        self.b.add(lt.ConcurrentOp.make((), regions))
        return regions

    @contextmanager
    def _loops(self, *loops: tuple[str, int], stages: int | None = None) -> Iterator[None]:
        with ExitStack() as scopes:
            for dim, step in loops:
                if dim != "g" or self.layer.product.extents["g"] > 1:
                    scopes.enter_context(self.b.loop(dim, step, _PIPELINED, stages))
            yield

    def _tiles(self, *dims: str, stages: int | None = None) -> Any:
        return self._loops(*((dim, self.steps.get(dim, 1)) for dim in dims), stages=stages)

    def _words(self, operand: int) -> Any:
        return self._loops(("mn"[operand], 1), ("k", self.layer.lanes))

    def _banked(self, over: list[str], format: str, hint: str, banks: int) -> SSAValue:
        buffer = self.b.buffer(over, LOCAL, format, hint)
        lt.tile_op(buffer).properties["banks"] = IntAttr(banks)
        return buffer

    def _load(self, operand: int) -> None:
        again = () if operand == self.layer.kept else (self.inner, "k")
        with self._tiles("g", self.outer, *again), self._words(operand):
            self.b.add(lt.SendOp.make(tile=self.b.inputs[operand], channel=self.feeds[operand]))

    def _receive(self, operands: list[int]) -> dict[int, SSAValue]:
        b, banks = self.b, (self.layer.rows, self.layer.columns)
        tiles = {
            i: self._banked(["mn"[i], "k"], format_of(b.inputs[i]), f"{'ab'[i]}_tile", banks[i])
            for i in operands
        }
        tasks = self._tasks(2) if len(operands) == 2 else None
        for i in operands:
            with ExitStack() as scope:
                if tasks:
                    scope.enter_context(b.inside(tasks[i]))
                scope.enter_context(self._words(i))
                b.add(lt.ReceiveOp.make(tile=tiles[i], channel=self.feeds[i]))
        return tiles

    def _multiply(self) -> None:
        b, layer, kept = self.b, self.layer, self.layer.kept
        with self._tiles("g", self.outer, stages=2):
            tiles = self._receive([] if kept is None else [kept])
            with self._tiles(self.inner, stages=2):
                cells = layer.rows * layer.columns
                sums = self._banked(["m", "n"], layer.product.accumulator, "sums", cells)
                reduction = b.accumulate(sums)
                with b.inside(reduction.body), self._tiles("k", stages=2):
                    tiles |= self._receive([i for i in (0, 1) if i != kept])
                    blocks = self._loops(
                        ("k", layer.lanes), ("m", layer.rows), ("n", layer.columns)
                    )
                    with blocks, b.loop("m", 1, "unit"), b.loop("n", 1, "unit"):
                        b.leaf([tiles[0], tiles[1]], sums, SYSTOLIC)
                with b.inside(reduction.epilogue), self._loops(("m", 1), ("n", layer.columns)):
                    b.add(lt.SendOp.make(tile=sums, channel=self.results))

    def _store(self) -> None:
        b, product, word = self.b, self.layer.product, ("n", self.layer.columns)
        with self._tiles("g", self.outer, self.inner):
            held = {
                view: b.buffer(["n"], LOCAL, access.format, "per_column")
                for view, access in zip(b.epilogue_operands, product.epilogue_operands, strict=True)
                if is_per_column(access)
            }
            if held:
                with self._loops(word):
                    for view, buffer in held.items():
                        b.copy(view, buffer)
            with self._loops(("m", 1), word):
                sums = b.buffer(["m", "n"], "registers", product.accumulator, "word")
                b.add(lt.ReceiveOp.make(tile=sums, channel=self.results))
                b.map(
                    [sums, *(held.get(x) or in_registers(b, x) for x in b.epilogue_operands)],
                    b.output,
                )


def outline(nest: lt.NestOp) -> tuple[object, ...]:
    """Everything about a nest but its names, its notes, and which tensors it reads."""
    numbers: dict[SSAValue, int] = {}
    lines = []
    for op in nest.walk():
        for value in (*op.operands, *op.results, *(x for r in op.regions for x in r.block.args)):
            numbers.setdefault(value, len(numbers))
        sizes = tuple(len(region.block.ops) for region in op.regions)
        operands = tuple((numbers[x], x.type) for x in op.operands)
        lines.append((op.name, tuple(sorted(op.properties.items())), operands, sizes))
    return tuple(lines)


def read(nest: Operation) -> EngineLayer | None:
    """The layer of a nest that uses the array. Its tile sizes and their order may be edited."""
    leaves = [x for x in nest.walk() if isinstance(x, lt.ContractOp) and x.unit]
    if not isinstance(nest, lt.NestOp) or not leaves:
        return None
    try:
        layer = _parse(nest, leaves[0])
        model = build(layer)
    except (ValueError, KeyError, IndexError, StopIteration):
        pass
    else:
        same = outline(model) == outline(nest)
        model.erase()
        if same:
            return layer
    raise PassFailedException(
        f"in {program.describe(nest)}: the engine cannot run this nest. Its four tasks must agree "
        "on the steps and the order of the tile loops, a step of k is whole words, and an operand "
        "stays on chip exactly when one step covers k"
    )


def _parse(nest: lt.NestOp, leaf: lt.ContractOp) -> EngineLayer:
    *_, outer, inner, k, lanes, rows, columns, _, _ = leaf.loops
    epilogue = next(op for op in nest.walk() if isinstance(op, lt.MapOp))
    a, b, *epilogue_operands = (access_of(view.result) for view in nest.views)
    product = Operator(
        *(dict(nest.dims.data), nest.reduced, MAC, (a, b), tuple(epilogue_operands)),
        *(to_body(epilogue.body), access_of(next(_outputs(nest))), nest.outputs[0].type),
        *(nest.location, dict(nest.attributes)),
    )
    steps = {loop.dim.data: loop.step.data for loop in (outer, inner)}
    words, ragged = divmod(k.step.data, lanes.step.data)
    ragged += product.extents["k"] % lanes.step.data
    if ragged or list(product.extents) != list("gmnk") or not engine_format(product):
        raise ValueError
    tiling = Tiling(steps["m"], steps["n"], words, outer.dim.data == "n")
    return EngineLayer(product, rows.step.data, columns.step.data, lanes.step.data, tiling)


def _outputs(nest: lt.NestOp) -> Iterator[SSAValue]:
    return (op.result for op in nest.body.ops if isinstance(op, lt.OutputOp))
