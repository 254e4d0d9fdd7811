"""looptree-tile-gpu"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from math import prod

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Operation
from xdsl.passes import ModulePass
from xdsl.rewriter import InsertPoint, Rewriter
from xdsl.utils.exceptions import PassFailedException

from accc.dialects import looptree as lt
from accc.dialects import program
from accc.dialects.attributes import IntAttr
from accc.dialects.looptree.config import config_of, task_key
from accc.dialects.looptree.contraction import matrix_roles, why_no_matrix
from accc.dialects.looptree.operator import MAC, Operator, read_operator
from accc.dialects.program import note
from accc.passes.cuda import families, mlps, rows, separable
from accc.passes.cuda.family import CYCLES_PER_SECOND
from accc.passes.cuda.matrix import as_matrix, moved_bytes
from accc.passes.cuda.pairs import Pair
from accc.targets.cuda.gpu import Gpu
from accc.targets.cuda.notes import CYCLES, GENERIC, SPARSITY, is_direct_sparse, sparse_kernel
from accc.targets.cuda.product import is_shared, uses_units
from accc.targets.cuda.settings import parse_arch
from accc.targets.settings import count
from accc.tuning.task import Task

_MOST_CONFIGS = 200
# A dense kernel that is shorter than this loses more by a late start than by sharing.
_SPREAD_CYCLES = 6000
# Sparse kernels gain by being spread up to this many blocks per SM, and dense ones up to one.
_SPREAD_SPARSE = 4
# What is estimated at this many times the best is not measured.
HOPELESS = 2.5


def family(kernel: str) -> str:
    """What the tuning history files a kernel under. A new number would disown all that is filed."""
    return f"cuda {kernel} 1"


def checked_gpu(arch: str, multiprocessors: int) -> Gpu:
    try:
        return Gpu(parse_arch(arch), count(1)(multiprocessors))
    except ValueError as error:
        raise PassFailedException(
            f"arch={arch}, multiprocessors={multiprocessors}: {error}"
        ) from error


@dataclass(frozen=True)
class TileGpuPass(ModulePass):
    """Bind each untiled nest to a grid and its threads.

    A contraction becomes an implicit matrix product on tensor cores or a direct sparse convolution,
    fed by a pipeline of asynchronous copies. A warp shares a long reduction, with the elementwise
    nests around it. A narrow MLP is one kernel, as are a gated MLP's first two products, and a
    depthwise layer with the pointwise one after it. In any other nest a thread computes a vector or
    a small box of results. A nest takes the configuration that tuning left on it, or else the one
    with the best estimate.
    """

    name = "looptree-tile-gpu"
    arch: str = "sm_90a"
    multiprocessors: int = 132
    tf32: bool = False

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        gpu, block = checked_gpu(self.arch, self.multiprocessors), program.main_block(op)
        operators = {nest: found for nest in block.ops if (found := read_operator(nest))}
        # From the end, so that an operator's sources are still the ones that it was read with.
        while operators:
            last = next(reversed(operators))
            if group := rows.group_ending_at(last, operators):
                new = rows.build(group)
                cycles = max(families.plain_cycles(operators[nest], gpu) for nest in group)
            elif fused := self._fused(last, gpu):
                pair, build, cycles = fused
                group, new = {x: operators[x] for x in pair.nests}, build()
            else:
                new, cycles = self._tiled(last, operators[last], gpu)
            new.attributes[CYCLES] = program.to_attribute(round(cycles))
            spread = _SPREAD_SPARSE if is_direct_sparse(new) else round(cycles) > _SPREAD_CYCLES
            if spread and gpu.overlaps_launches and any(map(is_shared, new.walk())):
                new.spread = IntAttr(int(spread))
            absorbed: list[Operation] = list(group or [last])
            if not uses_units(new):
                for operator in (operators[nest] for nest in absorbed):
                    if operator.function == MAC and (why := why_no_matrix(operator)):
                        new.attributes[GENERIC] = program.to_attribute(why)
            Rewriter.replace_op(last, new)
            for nest in reversed(absorbed):
                del operators[nest]
                if nest is not last:
                    Rewriter.erase_op(nest)

    def _fused(
        self, last: Operation, gpu: Gpu
    ) -> tuple[Pair, Callable[[], lt.NestOp], float] | None:
        """The two layers up to `last` that become one kernel, its builder and its cycles."""
        if pair := mlps.pair_ending_at(last, gpu):
            tile = mlps.best_tile(pair, gpu)
            return pair, partial(mlps.build, pair, tile), mlps.cycles(pair, tile, gpu)
        pair = separable.pair_ending_at(last)
        if pair and (patch := separable.best_tile(pair, gpu, self.tf32)):
            return pair, partial(separable.build, pair, patch), separable.cycles(pair, patch, gpu)
        return None

    def _tiled(self, nest: Operation, operator: Operator, gpu: Gpu) -> tuple[lt.NestOp, float]:
        listed, wanted = families.candidates(operator, gpu, self.tf32), config_of(nest)
        chosen = next((x for x in listed if wanted in (None, x.config)), None)
        if chosen is None:
            raise PassFailedException(
                f"in {program.describe(nest)}: no kernel has the configuration {wanted}; the one "
                f"with the best estimate is {listed[0].config}"
            )
        *earlier, last = families.build(operator, chosen.config, gpu)
        Rewriter.insert_op(earlier, InsertPoint.before(nest))
        return last, chosen.cycles

    def task_of(self, nest: Operation) -> Task | None:
        """The configurations of the most promising family, for the tuner."""
        if (operator := read_operator(nest)) is None or rows.group_ending_at(
            nest, {nest: operator}
        ):
            return None
        gpu = Gpu(self.arch, self.multiprocessors)
        users = filter(None, (use.operation.parent_op() for use in nest.results[0].uses))
        if any((found := self._fused(x, gpu)) and nest in found[0].nests for x in (nest, *users)):
            return None
        listed = families.candidates(operator, gpu, self.tf32)
        first = listed[0]
        alike = [x for x in listed if x.config.keys() == first.config.keys()]
        if len(alike) < 2:
            return None
        hopeful = sum(x.cycles < HOPELESS * first.cycles for x in alike[:_MOST_CONFIGS])
        kept = alike[: max(hopeful, 2)]
        features = {"work": prod(operator.extents.values()), "bytes": moved_bytes(operator)}
        if roles := matrix_roles(operator):
            features |= as_matrix(operator, roles, roles.depth).extents
        choice = note(operator, SPARSITY) if sparse_kernel(operator) != "dense" else None
        variant = f" {choice['kernel']} {choice['nonzeros']}" if choice else " tf32" * self.tf32
        return Task(
            family(first.config["kernel"]),
            task_key(operator) + variant,
            features,
            [dict(x.config) for x in kept],
            [x.cycles / CYCLES_PER_SECOND for x in kept],
            [x.config for x in alike[len(kept) :]],
        )
