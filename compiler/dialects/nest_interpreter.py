"""The meaning of a nest, point by point. It uses none of the back ends' address arithmetic.

Every array has an axis for each dimension of the nest. Tasks are generators, which yield when they
wait on a channel.
"""

from collections import deque
from collections.abc import Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from xdsl.ir import Block, Operation, SSAValue

from accc.dialects import accel, cuda, program
from accc.dialects import looptree as lt
from accc.dialects.attributes import format_of, shape_of
from accc.dialects.index import Index
from accc.dialects.nn.scalar import to_body
from accc.runtime.errors import SimulationError
from accc.runtime.formats import Array, numpy_type, parse_number
from accc.runtime.scalar import apply, fold
from accc.runtime.tiles import plan_dot


@dataclass(frozen=True)
class _Storage:
    """The element at the indices of `op` is `data[indices - origin]`."""

    op: lt.TileOp
    data: Array
    written: Array
    origin: Sequence[int]


@dataclass(frozen=True)
class _Scope:
    ranges: Mapping[str, range]
    values: dict[SSAValue, Any]

    @property
    def grid(self) -> dict[str, Array]:
        return dict(zip(self.ranges, np.ix_(*self.ranges.values()), strict=True))


def _holds(conditions: Sequence[Index], scope: _Scope) -> Array:
    holds = np.ones((1,) * len(scope.ranges), bool)
    for index in conditions:
        holds = holds & (index.evaluate(scope.grid) >= 0)
    return holds


def run_nest(nest: lt.NestOp, tensors: Mapping[SSAValue, Array]) -> list[Array]:
    interpreter = _Interpreter(nest, tensors)
    scope = _Scope({dim: range(extent) for dim, extent in nest.extents.items()}, {})
    try:
        seen = -1
        for _ in interpreter.block(nest.body.block, scope):
            if seen == (seen := interpreter.progress):
                raise SimulationError("the tasks are deadlocked")
        for result, (_, written) in zip(nest.outputs, interpreter.results, strict=True):
            part = (lt.join_of(result) and lt.written_part(result)) or lt.Part(1, 0, 1)
            if not written.reshape(-1, part.period)[:, part.start : part.stop].all():
                raise SimulationError("part of a result is never written")
    except SimulationError as error:
        raise SimulationError(f"in {program.describe(nest)}: {error}") from None
    return [data for data, _ in interpreter.results]


class _Interpreter:
    def __init__(self, nest: lt.NestOp, tensors: Mapping[SSAValue, Array]) -> None:
        self._nest, self._tensors = nest, tensors
        self._partials: dict[Operation, _Storage] = {}
        self._lockstep: dict[lt.ForOp, bool] = {}
        self._rank = len(nest.extents)
        self.progress = 0
        self.results = [
            (np.zeros(shape_of(x), numpy_type(format_of(x))), np.zeros(shape_of(x), bool))
            for x in nest.outputs
        ]

    def block(self, block: Block, scope: _Scope) -> Generator[None, None, list[Any]]:
        """Run a block, and give the tiles that it yields."""
        for op in block.ops:
            match op:
                case lt.YieldOp():
                    return [scope.values[tile] for tile in op.tiles]
                case lt.ForOp():
                    yield from self._loop(op, scope)
                case lt.AccumulateOp():
                    yield from self._accumulate(op, scope)
                case accel.WhenOp():
                    if op.holds(*self._first_and_last(scope)):
                        yield from self.block(op.body.block, scope)
                case cuda.WarpsOp() | cuda.PersistentOp():
                    yield from self.block(op.body.block, scope)
                case lt.ConcurrentOp():
                    tasks = [self.block(task.block, scope) for task in op.tasks]
                    while tasks := [task for task in tasks if next(task, "done") is None]:
                        yield
                case lt.SendOp() | lt.ReceiveOp():
                    yield from self._communicate(op, scope)
                case _:
                    self._simple(op, scope)
            self.progress += 1
        return []

    def _simple(self, op: Operation, scope: _Scope) -> None:
        match op:
            case lt.TileOp():
                scope.values[op.result] = self._allocate(op, scope)
            case lt.ChannelOp():
                scope.values[op.result] = deque(maxlen=op.depth.data)
            case cuda.PipelineOp():
                scope.values.update({x: deque(maxlen=op.stages.data) for x in op.channels})
            case cuda.LaunchOp() | cuda.PrefetchOp() | accel.ShiftOp():
                pass
            case lt.TransferOp():
                self._write(
                    scope.values[op.target], self._read(scope.values[op.source], scope), scope
                )
            case lt.LeafOp():
                self._write(scope.values[op.target], self._compute(op, scope), scope)
            case lt.BarrierOp():
                pass  # iterations run one after another here
            case _:
                raise SimulationError(f"the interpreter does not know {op.name}")

    def _allocate(self, op: lt.TileOp, scope: _Scope) -> _Storage:
        dtype = numpy_type(format_of(op.result))
        if isinstance(op, lt.WindowOp):
            shape = op.shape.data
            data, written = (
                self.results[op.index.data]
                if isinstance(op, lt.OutputOp)
                else (self._tensors[op.tensor], np.ones(shape, bool))
            )
            return _Storage(op, data.reshape(shape), written.reshape(shape), [0] * len(shape))
        reached = [index.evaluate(scope.grid) for index in op.indices]
        shape = tuple(int(np.ptp(positions)) + 1 for positions in reached)
        origin = [int(np.min(positions)) for positions in reached]
        return _Storage(op, np.zeros(shape, dtype), np.zeros(shape, bool), origin)

    def _locate(self, storage: _Storage, scope: _Scope) -> tuple[tuple[Array, ...], Array]:
        """An index into the storage for each point, and whether that point is inside it."""
        op, values = storage.op, scope.grid
        for name, tile in op.lookup_tiles.items() if isinstance(op, lt.ViewOp) else ():
            values[name] = self._read(scope.values[tile], scope).astype(np.int64)
        inside, at = np.ones((1,) * self._rank, bool), []
        for index, start, size in zip(op.indices, storage.origin, storage.data.shape, strict=True):
            position = index.evaluate(values) - start
            inside = inside & (position >= 0) & (position < size)
            at.append(np.clip(position, 0, size - 1))
        return tuple(np.broadcast_to(position, inside.shape) for position in at), inside

    def _read(self, storage: _Storage, scope: _Scope) -> Array:
        at, inside = self._locate(storage, scope)
        fill = storage.op.fill if isinstance(storage.op, lt.ViewOp) else None
        if not (storage.written[at].all() and (fill is not None or inside.all())):
            raise SimulationError("a read is out of range, or of something never written")
        outside = np.asarray(parse_number(fill.data) if fill else 0, storage.data.dtype)
        return np.where(inside, storage.data[at], outside)

    def _write(self, storage: _Storage, value: Array, scope: _Scope) -> None:
        at, inside = self._locate(storage, scope)
        if not inside.all():
            raise SimulationError("a write is out of range")
        storage.data[at] = np.broadcast_to(value, inside.shape) if at else value.reshape(())
        storage.written[at] = True

    def _compute(self, op: lt.LeafOp, scope: _Scope) -> Array:
        inputs, format = (
            [self._read(scope.values[x], scope) for x in op.inputs],
            format_of(op.target),
        )
        if isinstance(op, lt.AttendOp):
            return self._attend(op, inputs, scope)
        if isinstance(op, lt.MaskOp):
            old = self._read(scope.values[op.target], scope)
            fill = np.asarray(parse_number(op.fill.data), old.dtype)
            return np.where(_holds(op.conditions.data, scope), old, fill)
        if op.regions:
            return to_body(op.regions[0])(*inputs)
        if isinstance(op, accel.InvokeOp) and op.value is not None:
            value = np.asarray(parse_number(op.value.data), numpy_type(format))
            if op.conditions:
                old = self._read(scope.values[op.target], scope)
                return np.where(_holds(op.conditions.data, scope), old, value)
            if not inputs:
                return value
            if not any(scope.ranges[dim].start for dim in op.folded):
                self._write(scope.values[op.target], value, scope)
        old = self._read(scope.values[op.target], scope)
        axes = tuple(axis for axis, size in enumerate(old.shape) if size == 1)
        if isinstance(op, lt.ReduceOp | accel.InvokeOp) and op.function is not None:
            function = op.function.data
            return apply(function, format, [old, fold(function, inputs[0], axes, format)])
        a, b = inputs
        if isinstance(op, lt.ContractOp | accel.InvokeOp) and op.widens:
            axis = list(scope.ranges).index
            onto = {axis(dim): n for dim, n in lt.record_dims(op).items()}
            b = op.widens.data.decode(b, axis(lt.BYTE), onto)
        return apply(
            "add", format, [old, plan_dot(a.shape, b.shape, axes, format)(a[None], b[None])[0]]
        )

    def _attend(self, op: lt.AttendOp, inputs: Sequence[Array], scope: _Scope) -> Array:
        old, format = self._read(scope.values[op.target], scope), format_of(op.target)
        j, d = (list(scope.ranges).index(dim) for dim in "jd")

        def summed(a: Array, b: Array, axis: int) -> Array:
            a, b = a.astype(old.dtype), b.astype(old.dtype)
            return np.asarray(plan_dot(a.shape, b.shape, (axis,), format)(a[None], b[None])[0])

        scores = to_body(op.body)(summed(inputs[0], inputs[1], d), *inputs[3:])
        if op.conditions:
            scores = np.where(_holds(op.conditions.data, scope), scores, -np.inf)
        with np.errstate(invalid="ignore"):
            weights = np.exp(scores - scores.max(j, keepdims=True))
            weights /= weights.sum(j, keepdims=True)
        if op.empty.data == "zero":
            weights = np.nan_to_num(weights)
        return apply("add", format, [old, summed(weights, inputs[2], j)])

    def _loop(self, op: lt.ForOp, scope: _Scope) -> Iterator[None]:
        dim, step = op.dim.data, op.step.data
        start, stop = scope.ranges[dim].start, scope.ranges[dim].stop
        if op.lower is not None:
            start = max(start, int(self._read(scope.values[op.lower], scope).item()))
        if op.upper is not None:
            stop = min(stop, int(self._read(scope.values[op.upper], scope).item()))
        if op.kind_name == "thread" and self._in_lockstep(op):
            step = max(stop - start, 1)
        carried = [scope.values[tile] for tile in op.carried]
        tasks = []
        for first in range(start, stop, step):
            ranges = {**scope.ranges, dim: range(first, min(first + step, stop))}
            inner = _Scope(
                ranges, scope.values | dict(zip(op.body.block.args, carried, strict=True))
            )
            if op.conditions and not all(_holds([x], inner).any() for x in op.conditions.data):
                continue
            if op.kind_name == "unit" and not carried:
                tasks.append(self.block(op.body.block, inner))
            else:
                carried = yield from self.block(op.body.block, inner)
        while tasks := [task for task in tasks if next(task, "done") is None]:
            yield
        scope.values.update(zip(op.finals, carried, strict=True))

    def _in_lockstep(self, loop: lt.ForOp) -> bool:
        """Whether threads write only their own elements, so that all can take each op at once."""
        if loop not in self._lockstep:
            dim, inside = loop.dim.data, list(loop.body.walk())
            ops = [op for op in inside if op.dialect_name() in ("looptree", "accel")]
            writes = [op for op in ops if isinstance(op, lt.CopyOp | lt.LeafOp)]
            self._lockstep[loop] = (
                dim not in self._nest.reduced
                and not loop.operands
                and all(
                    isinstance(op, lt.BufferOp | lt.CopyOp | lt.LeafOp | lt.AccumulateOp)
                    or (isinstance(op, lt.ForOp) and not op.operands)
                    for op in ops
                )
                and all(
                    dim in lt.tile_op(op.target).used_dims
                    or (
                        isinstance(op, lt.CopyOp)
                        and lt.tile_op(op.target) in inside
                        and dim not in lt.tile_op(op.source).used_dims
                    )
                    for op in writes
                )
            )
        return self._lockstep[loop]

    def _first_and_last(self, scope: _Scope) -> tuple[bool, bool]:
        spans = [(scope.ranges[dim], extent) for dim, extent in self._nest.reduced.items()]
        return all(r.start == 0 for r, _ in spans), all(r.stop == n for r, n in spans)

    def _accumulate(self, op: lt.AccumulateOp, scope: _Scope) -> Iterator[None]:
        accumulator, (first, last) = scope.values[op.accumulator], self._first_and_last(scope)
        if op not in self._partials and not (first and last):
            whole = {dim: range(extent) for dim, extent in self._nest.extents.items()}
            self._partials[op] = self._allocate(accumulator.op, replace(scope, ranges=whole))
        initial = np.asarray(parse_number(op.initial.data), accumulator.data.dtype)
        self._write(accumulator, initial if first else self._read(self._partials[op], scope), scope)
        yield from self.block(op.body.block, scope)
        if last:
            yield from self.block(op.epilogue.block, scope)
        else:
            self._write(self._partials[op], self._read(accumulator, scope), scope)

    def _communicate(self, op: lt.SendOp | lt.ReceiveOp, scope: _Scope) -> Iterator[None]:
        queue, tile = scope.values[op.channel], scope.values[op.tile]
        while len(queue) == (queue.maxlen if isinstance(op, lt.SendOp) else 0):
            yield
        if isinstance(op, lt.SendOp):
            queue.append(self._read(tile, scope))
            return
        shape, value = self._locate(tile, scope)[1].shape, queue.popleft()
        if value.size != np.prod(shape):
            raise SimulationError(
                f"{value.size} elements arrive where {np.prod(shape)} are expected"
            )
        self._write(tile, value.reshape(shape), scope)
