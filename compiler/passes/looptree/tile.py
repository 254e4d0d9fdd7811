"""looptree-tile"""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp, UnitAttr
from xdsl.ir import SSAValue
from xdsl.passes import ModulePass
from xdsl.rewriter import InsertPoint, Rewriter
from xdsl.utils.exceptions import PassFailedException

from accc.dialects import accel, program
from accc.dialects import looptree as lt
from accc.dialects.attributes import IntsAttr
from accc.dialects.looptree.operator import Access, NestBuilder, Operator, read_operator
from accc.passes.looptree.chains import Chain, poser
from accc.passes.looptree.lockstep import Group, Way, load_dim
from accc.passes.looptree.online_attention import build_attention, pose_attention
from accc.passes.looptree.searches import Fused, Searches
from accc.passes.looptree.tiling_problem import (
    Posed,
    Poser,
    can_overwrite,
    is_tileable,
    whole_access,
)
from accc.runtime.scalar import Body
from accc.scheduling.objective import Cost, Measure, priced, total
from accc.scheduling.shoehorn import Operand, Stage, Tiling
from accc.scheduling.shoehorn.fusion import Banded
from accc.scheduling.shoehorn.pipelines import as_stage
from accc.scheduling.shoehorn.timed_fusion import Lockstep
from accc.targets.npu.chip import Chip, loops_digest

SCRATCHPAD = accel.SCRATCHPAD


@dataclass(frozen=True)
class TilePass(ModulePass, Chip):
    """Build the loops, buffers and copies of Shoehorn's best tiling within each nest's `space`.

    Nests that are joined by bands are tiled together, in the space of the last.
    """

    name = "looptree-tile"

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        schedule, block = program.note(op, program.SCHEDULE) or {}, program.main_block(op)
        nests = [x for x in block.ops if isinstance(x, lt.NestOp) and x.space]
        spaces = [nest.space.data for nest in nests if nest.space]
        searches = Searches(self, max([schedule.get("capacity", 0), *spaces]))
        measure = self.measures[len(self.measures) // 2]
        measure = priced(schedule["price"]) if "price" in schedule else measure
        costs = [Cost(*schedule.get("fetches_and_spills", ()))]
        for nest, space in zip(nests, spaces, strict=True):
            tile = self._fused if len(accel.chain_of(nest)) > 1 else self._alone
            if (cost := tile(nest, searches, space, measure)) is None:
                where = program.describe(nest)
                raise PassFailedException(f"in {where}: no tiling fits {space} bytes")
            costs.append(cost)
        if "objective" in schedule:
            modelled = total(costs)._asdict()
            if not all(cost.cycles for cost in costs[1:]):  # the exact search knows only traffic
                del modelled["cycles"], modelled["energy"]
            program.extend_note(op, program.SCHEDULE, **modelled, loops=loops_digest(block))

    def _alone(
        self, nest: lt.NestOp, searches: Searches, space: int, measure: Measure
    ) -> Cost | None:
        operator, result = _untiled(nest), nest.outputs[0]
        resident = _resident([nest])
        if operator.softmax:
            on_chip = {None if x is result else x for x in resident}
            found = searches.best_attention(pose_attention(operator, on_chip, self), space, measure)
            if found:
                Rewriter.replace_op(nest, build_attention(operator, on_chip, self, found))
            return found.cost if found else None
        under = _under_result(nest, resident)
        if not all(can_overwrite(operator, x) for x in under):
            raise PassFailedException(
                f"in {program.describe(nest)}: the result lies on an operand that it needs"
            )
        posed = Poser(operator, self)(resident, result in resident, bool(under))
        if (tiling := searches.best(posed.problem, space, measure)) is None:
            return None
        Rewriter.replace_op(nest, _Tiler(operator, self).tiled(posed, tiling))
        return Cost(tiling.traffic, tiling.cycles or 0, tiling.energy or 0)

    def _fused(
        self, last: lt.NestOp, searches: Searches, space: int, measure: Measure
    ) -> Cost | None:
        nests = accel.chain_of(last)
        operators, resident = {nest: _untiled(nest) for nest in nests}, _resident(nests)
        chain, posing = Chain(nests, list(operators.values())), poser(self, operators)
        posed = chain.posed(resident, posing)
        group, under = Group(nests, operators), _under_result(last, resident)
        in_lockstep = {
            way.lockstep: way
            for way in group.ways(resident, posing, self)
            if all(group.may_overwrite(x, way) for x in under)
        }
        cuts = () if under else chain.cuts()
        ways: list[Fused] = [*in_lockstep, *(chain.members(posed, cut) for cut in cuts)]
        if (best := searches.best_fused(ways, space, measure)) is None:
            return None
        members, tilings, cost = best
        if isinstance(members, Lockstep):
            self._in_lockstep(
                nests, in_lockstep[members], [x for x in tilings if isinstance(x, Tiling)]
            )
            return cost
        for old, own, member, tiling in zip(nests, posed, members, tilings, strict=True):
            tiler = _Tiler(_untiled(old), self)
            if isinstance(tiling, Banded):
                Rewriter.replace_op(old, tiler.fused(own, member.dim, tiling))
            else:
                stage = replace(own, problem=as_stage(own.problem)) if tiling.cores else own
                Rewriter.replace_op(old, tiler.tiled(stage, tiling))
        return cost

    def _in_lockstep(self, nests: Sequence[lt.NestOp], way: Way, tilings: Sequence[Tiling]) -> None:
        band = accel.Band(None, len(way.loops))
        steps = [1] * (band.depth - 1) + [tilings[0].steps[way.lockstep.members[0][1]]]
        for access in way.loaded:
            assert access.source is not None
            views = [x for nest in nests for x in nest.views if x.source is access.source]
            dims = (load_dim(access, loop) for loop in way.loops)
            user = views[0].nest
            assert user.parent is not None
            load = _load(access, band, user, dict(zip(dims, steps, strict=True)))
            first = next(x for x in user.parent.ops if any(x is view.nest for view in views))
            Rewriter.insert_op(load, InsertPoint.before(first))
            for view in views:
                view.operands[0] = load.outputs[0]
        for nest, posed, tiling in zip(nests, way.posed, tilings[len(way.loaded) :], strict=True):
            operator = _untiled(nest)
            if nest is not nests[-1]:
                operator = replace(operator, result_type=accel.band_type(nest.outputs[0], band))
            tiler = _Tiler(operator, self)
            with ExitStack() as scopes:
                for loop in way.loops[:-1]:
                    scopes.enter_context(tiler.b.loop(loop.dims[nest], 1))
                Rewriter.replace_op(nest, tiler.tiled(posed, tiling))


def _load(access: Access, band: accel.Band, user: lt.NestOp, steps: Mapping[str, int]) -> lt.NestOp:
    """A nest that brings a tensor on chip tile by tile."""
    assert access.source is not None
    dims = {f"d{axis}": size for axis, size in enumerate(access.shape) if size > 1}
    read, written = (whole_access(x, access.shape) for x in (access.source, None))
    type, notes = accel.band_type(access.source, band), {program.KIND: program.to_attribute("load")}
    body = Body((access.format,))
    b = NestBuilder(
        Operator(dims, {}, None, (), (read,), body, written, type, user.location, notes)
    )
    with b.loops(steps.items()):
        b.copy(b.epilogue_operands[0], b.output)
    return b.nest


def _under_result(nest: lt.NestOp, resident: Iterable[SSAValue]) -> list[SSAValue]:
    address = accel.resident_address(result := nest.outputs[0])
    return [x for x in resident if x is not result and accel.resident_address(x) == address]


def _resident(nests: Sequence[lt.NestOp]) -> set[SSAValue]:
    return {x for x in accel.chain_tensors(nests) if accel.resident_address(x) is not None}


def _untiled(nest: lt.NestOp) -> Operator:
    operator = read_operator(nest)
    if operator is None or not is_tileable(operator):
        where = program.describe(nest)
        raise PassFailedException(f"in {where}: only an untiled, linear nest can be tiled")
    return operator


class _Tiler:
    def __init__(self, operator: Operator, chip: Chip) -> None:
        self.b, self.levels = NestBuilder(operator), list(chip.memories(0))
        self.inputs, self.epilogue_operands = list(self.b.inputs), list(self.b.epilogue_operands)
        self.double = False  # whether the buffers of the stage that is being built are

    def fused(self, posed: Posed, dim: str, banded: Banded) -> lt.NestOp:
        operands = posed.problem.inputs + posed.problem.extras
        slots = [(self.inputs, i) for i in posed.inputs] + [
            (self.epilogue_operands, i) for i in posed.epilogue_operands
        ]

        def stage(which: Sequence[int], sliding: bool) -> None:
            for n in which:
                tiles, i = slots[n]
                tiles[i] = self._staged(tiles[i], operands[n], sliding)

        stage(banded.held, False)
        with self.b.loop(dim, banded.step):
            stage(banded.sliding, True)
            rest = [x for n, x in enumerate(slots) if n not in banded.held + banded.sliding]
            inputs, epilogue_operands = (
                [i for x, i in rest if x is own] for own in (self.inputs, self.epilogue_operands)
            )
            return self.tiled(Posed(banded.problem, inputs, epilogue_operands), banded.inner)

    def tiled(self, posed: Posed, tiling: Tiling) -> lt.NestOp:
        b, problem = self.b, posed.problem
        b.nest.cores = IntsAttr(tiling.cores) if tiling.cores else None
        unstaged = dict(zip(posed.epilogue_operands, problem.extras, strict=True))
        if tiling.hoisted:
            self._stage_extras(unstaged, [i for i, x in unstaged.items() if problem.broadcasts(x)])
        kind = ("pipelined", 2) if problem.double_buffered and tiling.cycles is None else ()
        accumulator = None
        with ExitStack() as scopes:
            for node in tiling.nodes:
                self.double = isinstance(node, Stage) and node.double
                if not isinstance(node, Stage):
                    scopes.enter_context(b.loop(node, tiling.steps[node], *kind))
                elif node.operand != problem.output:
                    i, operand = posed.inputs[node.operand], problem.inputs[node.operand]
                    self.inputs[i] = self._staged(self.inputs[i], operand, node.sliding)
                elif b.operator.function is None:
                    self._finish(posed, tiling, unstaged, None)
                    break
                else:
                    accumulator = b.output
                    if problem.accumulator_width:
                        level = self.levels[problem.accumulator_memory]
                        format = b.operator.accumulator
                        accumulator = self._buffer(b.output, level, False, format, "acc")
                    reduction = b.accumulate(accumulator)
                    with b.inside(reduction.epilogue):
                        self._finish(posed, tiling, unstaged, accumulator)
                    scopes.enter_context(b.inside(reduction.body))
            if accumulator is not None:
                b.leaf(self.inputs, accumulator)
        return b.nest

    def _staged(self, view: SSAValue, operand: Operand, sliding: bool = False) -> SSAValue:
        return self.b.copy(view, self._buffer(view, self.levels[operand.memory], sliding))

    def _buffer(
        self, like: SSAValue, level: str, circular: bool = False, format: str = "", hint: str = ""
    ) -> SSAValue:
        buffer = self.b.buffer_like(like, level, circular, format, hint)
        assert isinstance(buffer.owner, lt.BufferOp)
        buffer.owner.double = UnitAttr() if self.double else None
        return buffer

    def _stage_extras(self, unstaged: dict[int, Operand], which: list[int]) -> None:
        for i in which:
            self.epilogue_operands[i] = self._staged(self.epilogue_operands[i], unstaged.pop(i))

    def _finish(
        self,
        posed: Posed,
        tiling: Tiling,
        unstaged: dict[int, Operand],
        accumulator: SSAValue | None,
    ) -> None:
        """Apply the epilogue to a complete tile, and send it out."""
        b, problem = self.b, posed.problem
        self._stage_extras(unstaged, [i for i, x in unstaged.items() if not problem.drains(x)])
        with ExitStack() as scope:
            if tiling.drain:
                scope.enter_context(b.loop(*tiling.drain))
            self._stage_extras(unstaged, list(unstaged))
            result = b.output
            if problem.result_width:
                result = self._buffer(b.output, SCRATCHPAD)
            elif problem.store_width and accumulator is not None:
                result = accumulator
            if result is not accumulator or not b.operator.body.is_identity:
                b.map([*filter(None, [accumulator]), *self.epilogue_operands], result)
            if result is not b.output:
                b.copy(result, b.output)
