"""Prints a Hopper product whose threads change the first operand on its way to the tensor cores."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from xdsl.ir import SSAValue

from accc.backends.cfamily.addressing import Span, condition, unproven
from accc.backends.cfamily.kernel import Array
from accc.backends.cfamily.scalars import convert, type_name
from accc.backends.cuda.hopper import HopperKernel
from accc.backends.cuda.packed_halves import multiply_add
from accc.dialects import looptree as lt
from accc.dialects.attributes import format_of
from accc.dialects.index import Index
from accc.dialects.nn.scalar import to_body
from accc.targets.cuda.gpu import WARP, WARP_GROUP
from accc.targets.cuda.product import prologue_lanes

_FORM = (
    "a prologue is thread loops over m, by 1, and k, by {}, which divides its extent. They copy "
    "views to registers, and map those and the first operand into that operand. t has extent 1"
)


class PrologueKernel(HopperKernel):
    """The operand's tile stays as it is in shared memory. Its changed rows exist in registers."""

    HEADER = "prologue.cuh"

    def multiply(self) -> None:
        loads, change = self._parts()
        out, tile, lanes = self.out, self.form.leaf.inputs[0], prologue_lanes(self.depth)
        pieces = f"[{self.depth // 4 // lanes}][{lanes}]"
        whole = f"[{self._rows // self._groups // 64}][2]{pieces}"
        out.line(f"alignas(16) {type_name(self.format)} rows{whole};")
        names = {x.target: out.name("operand") for x in loads}
        by_row = {x.target: "m" in lt.tile_op(x.target).used_dims for x in loads}
        for target, name in names.items():
            sizes = whole if by_row[target] else pieces
            out.line(f"alignas(16) {type_name(format_of(target))} {name}{sizes};")

        def place(target: SSAValue, name: str, at: tuple[Index, ...]) -> None:
            buffer = lt.tile_op(target)
            assert isinstance(buffer, lt.StorageOp) and buffer.over is not None
            dims = buffer.over.data
            spelled = name + "".join(f"[{index}]" for index in at)
            self.arrays[target] = Array(
                spelled, dims, [self.spans[d].size for d in dims], self.corner()
            )

        step = self.counter("step", self._span // self.depth)
        with out.block(f"auto fetch = [&](int {step})", ";"):
            for load in loads:
                with self._pieces(step, by_row[load.target]) as (at, _):
                    place(load.target, names[load.target], at)
                    self.op(load)
            firsts = (name + "[0]" * (4 if by_row[x] else 2) for x, name in names.items())
            some = map(convert, firsts, map(format_of, names), ["float32"] * len(names))
            out.line(f"return {' + '.join(some) or '0.0f'};")
        with (
            out.block(f"auto change = [&](int {step})", ";"),
            self._pieces(step, True) as (at, beyond),
        ):
            for target, name in names.items():
                place(target, name, at if by_row[target] else at[-1:])
            place(tile, "rows", at)
            self._change(change, beyond)
        out.line(f"product.run(ring, steps, {self._weight_offset}, rows, fetch, change);")

    def _change(self, op: lt.MapOp, beyond: Index) -> None:
        """Where `beyond` is not negative, TMA has filled in zeros, and they must stay."""
        found = multiply_add(to_body(op.body))
        if found is None or any("k" not in lt.tile_op(x).used_dims for x in op.inputs):
            with self.guard([beyond]):
                return self.op(op)
        name = f"multiply_add{'_relu' * found.relu}<{self.spans['k'].size}>"
        present = condition(unproven([beyond], self.extents), self.extents)
        arguments = ", ".join(self.arrays[op.inputs[i]].name for i in found.arguments)
        self.out.line(f"{name}({self.arrays[op.target].name}, {present}, {arguments});")

    def _parts(self) -> tuple[list[lt.CopyOp], lt.MapOp]:
        rows, lanes, tile = self.form.prologue, prologue_lanes(self.depth), self.form.leaf.inputs[0]
        runs = rows.body.block.first_op if rows else None
        extents = self.nest.extents
        if rows and isinstance(runs, lt.ForOp) and not runs.next_op:
            *loads, change = (x for x in runs.body.ops if not isinstance(x, lt.BufferOp))
            copies = [x for x in loads if isinstance(x, lt.CopyOp) and _fills_registers(x, runs)]
            loops = [(x.dim.data, x.step.data, x.kind_name) for x in (rows, runs)]
            if (
                loops == [("m", 1, "thread"), ("k", lanes, "thread")]
                and (extents["t"], extents["k"] % lanes) == (1, 0)
                and copies == loads
                and isinstance(change, lt.MapOp)
                and change.target is tile
                and {*change.inputs} <= {tile, *(x.target for x in copies)}
            ):
                return copies, change
        raise self.refuse(_FORM.format(lanes))

    @contextmanager
    def _pieces(self, step: Index, by_row: bool) -> Iterator[tuple[tuple[Index, ...], Index]]:
        """Each run that a thread holds: its subscripts, and what is negative unless it is past k.

        Runs past a ragged edge count as the last within it, so that their loads need no branch.
        """
        extents, lanes, outer = self.extents, prologue_lanes(self.depth), dict(self.spans)
        group, inside = Index.of("thread").divmod(WARP_GROUP, extents)
        warp, lane = inside.divmod(WARP, extents)
        quad, member = lane.divmod(4, extents)
        bands, runs = self._rows // self._groups // 64, self.depth // 4 // lanes
        with ExitStack() as scope:
            scope.enter_context(self.out.block(""))
            at: tuple[Index, ...] = ()
            if by_row:
                at = band, half = tuple(
                    scope.enter_context(self.repeat(*x)) for x in (("band", bands), ("half", 2))
                )
                self._enter("m", (group * bands + band) * 64 + warp * 16 + half * 8 + quad, 1)
            run = scope.enter_context(self.repeat("run", runs))
            first = self.spans["k"].start + step * self.depth + (member * runs + run) * lanes
            self._enter("k", first - self.spans["k"].start, lanes)
            self.in_thread = True
            yield (*at, run), first - self.nest.extents["k"]
            self.in_thread = False
        self.spans = outer

    def _enter(self, dim: str, offset: Index, size: int) -> None:
        start, count = self.spans[dim].start + offset, self.nest.extents[dim] // size
        number = start.divmod(size, self.extents)[0]
        if number.range(self.extents)[1] >= count:
            clamped = self.counter(dim, count)
            self.out.line(f"const int {clamped} = min({self.spell(number)}, {count - 1});")
            start = clamped * size
        self.spans[dim] = Span(start, size, ())


def _fills_registers(copy: lt.CopyOp, loop: lt.ForOp) -> bool:
    view, buffer = copy.source.owner, copy.target.owner
    own = isinstance(buffer, lt.BufferOp) and buffer.parent_op() is loop and buffer.over is not None
    direct = isinstance(view, lt.ViewOp) and not view.lookups
    return own and direct and "n" not in lt.tile_op(copy.target).used_dims
