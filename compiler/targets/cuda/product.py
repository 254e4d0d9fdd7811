"""Reads a nest in which a whole thread block works on one contraction, for a hand-tuned leaf."""

from xdsl.ir import Operation, SSAValue
from xdsl.utils.exceptions import PassFailedException

from accc.dialects import cuda, program
from accc.dialects import looptree as lt
from accc.dialects.attributes import format_of
from accc.dialects.looptree.operator import access_of
from accc.dialects.weights import Weights
from accc.runtime.errors import suggestion
from accc.runtime.formats import Array, width
from accc.runtime.integers import round_up
from accc.targets.cuda.gpu import Gpu
from accc.targets.cuda.units import UNITS, WGMMA_PROLOGUE, Family, Unit
from accc.targets.cuda.weights import weight_matrix

# The memory level of tiles that a block holds in registers. See `fragments.py`.
FRAGMENTS = "fragments"
# An epilogue can hold so many bytes for each of its columns in registers, such as a bias.
HELD_COLUMN_BYTES = 4

_SPARSE_FORM = (
    "Grid loops cut g by 1, n and m. Inside, one loop over k copies a view of the input to a "
    "shared buffer, and contracts that with a view of the weights"
)
_FORMS = {
    Family.STAGED: (
        "The sum is in shared memory, over rows and columns. Inside, one loop over k, the only "
        "reduced dimension, copies two views to shared buffers and contracts them. Any other loop "
        "over k is on the grid. Without `async` copies, mma.sync runs in any nest"
    ),
    Family.NARROW: (
        "The sum is in shared memory, over g, m and n. Grid loops cut g by 1, and n and k in whole "
        "strips and steps. Inside, one loop over k copies a view of the input to a shared buffer, "
        "and contracts that with narrow weights at [g, n, k], in blocks of a multiple of 8"
    ),
    Family.SPECIALISED: (
        "Grid loops cut g by 1, m, n and perhaps t and k. Inside, loops over t, by 1, and over k "
        "copy two views to shared buffers and contract them. The epilogue of a sum in registers is "
        "thread loops over m, by 1, and n, by 2, 4, 8 or 16, and such a sum cannot be split"
    ),
}


def refusal(nest: lt.NestOp, problem: str) -> PassFailedException:
    return PassFailedException(f"in {program.describe(nest)}: {problem}")


def in_thread(op: lt.NestedOp) -> bool:
    return any(loop.kind_name == "thread" for loop in op.loops)


def is_shared(op: Operation) -> bool:
    return isinstance(op, cuda.SharedOp) or (
        isinstance(op, lt.BufferOp) and op.level.data == "shared"
    )


def has_fragments(nest: lt.NestOp) -> bool:
    return any(isinstance(x, lt.BufferOp) and x.level.data == FRAGMENTS for x in nest.walk())


def uses_units(nest: lt.NestOp) -> bool:
    return any(isinstance(x, lt.ContractOp) and x.unit for x in nest.walk())


def product_unit(nest: lt.NestOp) -> Unit | None:
    """The unit of a `Product`. None for any other nest, which is printed op by op.

    mma.sync also runs in those, and wgmma on fragments. The other units exist only as a `Product`.
    """
    ops = list(nest.walk())
    contractions = [x for x in ops if isinstance(x, lt.ContractOp)]
    names = [x.unit.data for x in contractions if x.unit]
    for name in (x for x in names if x not in UNITS):
        raise refusal(nest, f"a GPU has no unit {name!r}; {suggestion(name, UNITS)}")
    units = [UNITS[name] for name in names if not has_fragments(nest)]
    if own := [x for x in units if x.family != Family.STAGED or x.instructions]:
        return own[0]
    alone = len(units) == len(contractions) == 1 and not any(
        isinstance(x, lt.YieldOp | lt.ReduceOp) for x in ops
    )
    summed = alone and any(isinstance(x, lt.AccumulateOp) for x in contractions[0].ancestors())
    return (
        units[0]
        if summed and any(isinstance(x, lt.CopyOp) and x.asynchronous for x in ops)
        else None
    )


def prologue_lanes(depth: int) -> int:
    """A thread has a quarter of a step of each of its rows, in vectors of this many."""
    return min(depth // 4, 8)


def sender_of(receive: lt.ReceiveOp) -> lt.SendOp:
    def loops(op: lt.NestedOp) -> list[object]:
        return [x.properties for x in op.ancestors() if isinstance(x, lt.ForOp | cuda.PersistentOp)]

    others = [use.operation for use in receive.channel.uses if use.operation is not receive]
    send = others[0] if len(others) == 1 else None
    if not isinstance(send, lt.SendOp) or loops(send) != loops(receive):
        problem = "a pipeline's channel has one send and one receive, in equal loops"
        raise refusal(receive.nest, problem)
    return send


class Product:
    """Grid loops around one sum, to which the `loops` over reduced dimensions add tiles.

    `sources` has the view behind each operand that is staged in shared memory.
    """

    def __init__(self, nest: lt.NestOp, gpu: Gpu, weights: Weights) -> None:
        unit = product_unit(nest)
        assert unit is not None
        self.nest, self.unit, self.gpu, self.weights = nest, unit, gpu, weights
        sums = [op for op in nest.walk() if isinstance(op, lt.AccumulateOp)]
        self.require(len(sums) == 1 and not in_thread(sums[0]) and nest.threads)
        assert nest.threads is not None
        self.sum, self.threads, self.loops = sums[0], nest.threads.data, list[lt.ForOp]()
        block = self.sum.body.block
        while isinstance(loop := block.first_op, lt.ForOp) and not (loop.next_op or loop.operands):
            self.loops.append(loop)
            block = loop.body.block
        leaf, accumulator = block.last_op, lt.tile_op(self.sum.accumulator)
        self.require(isinstance(leaf, lt.ContractOp) and isinstance(accumulator, lt.StorageOp))
        assert isinstance(leaf, lt.ContractOp) and isinstance(accumulator, lt.StorageOp)
        self.leaf, self.accumulator, self.format = leaf, accumulator, format_of(leaf.inputs[0])
        self.pipeline = next((x for x in nest.body.ops if isinstance(x, cuda.PipelineOp)), None)
        self.copies = [x for x in block.ops if isinstance(x, lt.CopyOp)]
        receives = [x for x in block.ops if isinstance(x, lt.ReceiveOp)]
        self.sources: dict[SSAValue, SSAValue] = {x.target: x.source for x in self.copies}
        self.sources |= {x.tile: sender_of(x).tile for x in receives}
        transfers = [*self.copies, *receives]
        # Thread loops that change the first operand. Their printer checks their form.
        before = leaf.prev_op if unit is WGMMA_PROLOGUE else None
        self.prologue = before if isinstance(before, lt.ForOp) else None
        work = [*transfers, *filter(None, [self.prologue]), leaf]
        reduced = "tk" if unit.family == Family.SPECIALISED else "k"
        self.require(
            "".join(each.dim.data for each in self.loops) == reduced
            and all(each.kind_name == "sequential" for each in self.loops[:-1])
            and self.loops[-1].kind_name in ("sequential", "pipelined")
            and [x for x in block.ops if not isinstance(x, lt.StorageOp)] == work
            and len(self.sources) == len(transfers)
            and all(x.channel.owner is self.pipeline for x in receives)
            and self.sources.keys() <= set(leaf.inputs)
            and all(is_shared(lt.tile_op(tile)) for tile in self.sources)
            and all(isinstance(x.owner, lt.ViewOp) for x in self.sources.values())
            and leaf.target is self.sum.accumulator
            and (format_of(leaf.target), float(self.sum.initial.data)) == (unit.sums, 0)
            and accumulator.over is not None
            and all(x.dim.data in nest.reduced for x in self.sum.loops[len(accumulator.loops) :])
            and all(x.kind_name == "grid" for x in self.sum.loops if x.dim.data in nest.reduced)
        )
        self.formats = list(map(format_of, leaf.inputs))
        if not (unit.runs_on(gpu) and unit.takes(*map(format_of, leaf.operands))):
            formats = " and ".join(dict.fromkeys(self.formats))
            raise refusal(nest, f"{gpu.arch} has no unit {unit.name!r} for {formats}")
        self.depth, self.width = self.loops[-1].step.data, width(self.format)
        stages = self.pipeline.stages if self.pipeline else self.loops[-1].stages
        self.stages = stages.data if stages and all(x.asynchronous for x in self.copies) else 1
        self.blocks_per_sm = nest.blocks_per_sm.data if nest.blocks_per_sm else 1

    def require(self, condition: object) -> None:
        if not condition:
            form = _FORMS.get(self.unit.family, _SPARSE_FORM)
            sums = self.unit.sums
            raise refusal(self.nest, f"a block accumulates once, from 0, into {sums}. {form}")

    def steps(self) -> dict[str, int]:
        """The block's share of each of g, m, n, t and k, which at most one grid loop cuts."""
        cuts = {loop.dim.data: loop.step.data for loop in self.sum.loops}
        extents = self.nest.extents
        self.require(
            extents.keys() == set("gmntk")
            and self.nest.reduced.keys() == set("tk")
            and len(cuts) == len(self.sum.loops)
            and all(loop.kind_name == "grid" for loop in self.sum.loops)
            and cuts.keys() >= set("gmn")
            and cuts["g"] == 1
            and all(
                lt.tile_op(tile).used_dims.isdisjoint(other)
                for tile, other in zip(self.leaf.inputs, "nm", strict=True)
            )
        )
        return {**extents, "k": round_up(extents["k"], self.depth), **cuts}

    def constant(self, view: SSAValue) -> Array | None:
        """The weights behind a view, over g, n, t and k."""
        access = access_of(view)
        array = self.weights.constant(access.source) if access.source else None
        if array is None or access.lookups:
            return None
        return weight_matrix(access, self.nest.extents, array)

    def full_size_loads(self) -> list[lt.CopyOp]:
        """The epilogue's copies of operands with a value for each result, such as a residual."""
        return [
            x
            for x in self.sum.epilogue.walk()
            if isinstance(x, lt.CopyOp)
            and isinstance(view := x.source.owner, lt.ViewOp)
            and view.used_dims >= {"m", "n"}
            and not view.lookups
            and lt.tile_op(x.target).parent is x.parent
        ]
