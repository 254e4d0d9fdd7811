"""looptree-tile-gpu"""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from math import gcd, prod

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import SSAValue
from xdsl.passes import ModulePass
from xdsl.rewriter import Rewriter
from xdsl.utils.exceptions import PassFailedException

from accc.dialects import looptree as lt
from accc.dialects import program
from accc.dialects.attributes import format_of
from accc.dialects.index import Index, unflatten
from accc.dialects.looptree.operator import NestBuilder, Operator, read_operator
from accc.passes import gpu_config
from accc.passes.contraction import CHUNK_BYTES, Roles, is_chunked, matrix_roles, storage_order
from accc.runtime.formats import width
from accc.targets.backends.cuda import SETTINGS
from accc.targets.gpu import Gpu

_THREADS = 128
_MAX_UNROLLED = 64


@dataclass(frozen=True)
class TileGpuPass(ModulePass):
    """Bind each untiled nest to a grid and its threads.

    A contraction with packed operands becomes an implicit matrix product on tensor cores, fed by a
    pipeline of asynchronous copies. In any other nest a thread computes one vector of results.
    """

    name = "looptree-tile-gpu"
    arch: str = "sm_90a"
    multiprocessors: int = 132
    tf32: bool = False

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        for key in ("arch", "multiprocessors"):
            try:
                SETTINGS[key](getattr(self, key))
            except ValueError as error:
                raise PassFailedException(f"{key}: {error}") from error
        for nest in list(program.main_block(op).ops):
            if (operator := read_operator(nest)) is None:
                continue
            roles = matrix_roles(operator)
            if roles and all(is_chunked(operator, x, roles.depth) for x in operator.inputs):
                Rewriter.replace_op(nest, self._on_tensor_cores(operator, roles))
            else:
                Rewriter.replace_op(nest, self._on_threads(operator))

    def _unit(self, format: str) -> str:
        if format == "float32":
            return "mma_tf32" if self.tf32 else "mma_3xtf32"
        return "wgmma" if Gpu(self.arch).has_wgmma else "mma"

    def _on_tensor_cores(self, operator: Operator, roles: Roles) -> lt.NestOp:
        reduced = sorted(operator.reductions, key=lambda dim: dim == roles.depth)
        batch = {"g": roles.shared} if roles.shared else {}
        operator = _fused(operator, {**batch, "m": roles.rows, "n": roles.columns}, {"k": reduced})
        extents, format = operator.extents, operator.inputs[0].format
        unit, sizes = self._unit(format), [extents.get(dim, 1) for dim in "gmnk"]
        config = gpu_config.choose(sizes, width(format), unit, Gpu(self.arch), self.multiprocessors)

        b = NestBuilder(operator, config.threads)
        grid = {**dict.fromkeys(batch, 1), "m": config.rows, "n": config.columns}
        if config.span < extents["k"]:
            grid["k"] = config.span
        with ExitStack() as loops:
            for dim, step in grid.items():
                loops.enter_context(b.loop(dim, step, "grid"))
            accumulator = b.buffer([*batch, "m", "n"], "shared", operator.accumulator, "acc")
            reduction = b.accumulate(accumulator)
            with b.inside(reduction.body), b.loop("k", config.depth, "pipelined", config.stages):
                tiles = [
                    b.copy(view, b.buffer([*batch, dim, "k"], "shared", format, hint), True)
                    for view, dim, hint in zip(b.inputs, "mn", ("a_tile", "b_tile"), strict=True)
                ]
                b.leaf(tiles, accumulator, unit)
            lanes = gcd(_lanes(operator), extents["n"])
            with b.inside(reduction.finish), b.loop("m", 1, "thread"), b.loop("n", lanes, "thread"):
                _finish(b, [_in_registers(b, accumulator)])
        return b.nest

    def _on_threads(self, operator: Operator) -> lt.NestOp:
        order = storage_order(operator)
        lanes = gcd(_lanes(operator), operator.dims[order[-1]]) if order else 1
        total, work = prod(operator.dims.values()), prod(operator.reductions.values())
        # A long reduction with few results needs threads more than it needs wide loads.
        while lanes > 1 and work > 16 and total < lanes * _THREADS * self.multiprocessors:
            lanes //= 2
        name = next(dim for dim in ("i", "item", "item0") if dim not in operator.reductions)
        operator = _fused(operator, {name: order}, {dim: [dim] for dim in operator.reductions})
        b = NestBuilder(operator, _THREADS)
        with b.loop(name, _THREADS * lanes, "grid"), b.loop(name, lanes, "thread"):
            if operator.function is None:
                _finish(b, [])
                return b.nest
            accumulator = b.buffer([name], "registers", operator.accumulator, "acc")
            reduction = b.accumulate(accumulator)
            with b.inside(reduction.body), ExitStack() as loops:
                for dim in operator.reductions:
                    loops.enter_context(
                        b.loop(dim, 1, "unrolled" if work <= _MAX_UNROLLED else None)
                    )
                b.leaf([_in_registers(b, view) for view in b.inputs], accumulator)
            with b.inside(reduction.finish):
                _finish(b, [accumulator])
        return b.nest


def _lanes(operator: Operator) -> int:
    """How many results make one widest store."""
    return min(CHUNK_BYTES // width(format_of(operator.result_type)), 8)


def _fused(
    operator: Operator, dims: Mapping[str, Sequence[str]], reductions: Mapping[str, Sequence[str]]
) -> Operator:
    """The operator with each group of dimensions as one, the last of a group varying fastest."""
    groups, old = {**dims, **reductions}, operator.extents
    extents = {name: prod(old[dim] for dim in group) for name, group in groups.items()}
    values: dict[str, Index] = {}
    for name, group in groups.items():
        digits = unflatten(Index.of(name), [old[dim] for dim in group], extents)
        values.update(zip(group, digits, strict=True))
    new_dims, new_reductions = ({name: extents[name] for name in x} for x in (dims, reductions))
    return operator.reindexed(new_dims, new_reductions, values)


def _registers(b: NestBuilder, tile: SSAValue) -> SSAValue:
    over = [dim for dim in b.operator.extents if dim in lt.tile_op(tile).used_dims]
    return b.buffer(over, "registers", format_of(tile), f"{tile.name_hint}_reg")


def _in_registers(b: NestBuilder, tile: SSAValue) -> SSAValue:
    return b.copy(tile, _registers(b, tile))


def _finish(b: NestBuilder, accumulator: list[SSAValue]) -> None:
    operands = [*accumulator, *(_in_registers(b, view) for view in b.extras)]
    result = _registers(b, b.output)
    b.map(operands, result)
    b.copy(result, b.output)
