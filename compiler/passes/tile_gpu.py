"""looptree-tile-gpu"""

from contextlib import ExitStack
from dataclasses import dataclass
from math import gcd

from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.passes import ModulePass
from xdsl.rewriter import Rewriter
from xdsl.utils.exceptions import PassFailedException

from accc.dialects import looptree as lt
from accc.dialects import program
from accc.dialects.looptree.operator import NestBuilder, Operator, read_operator
from accc.passes import gpu_config
from accc.passes.contraction import Roles, is_chunked, matrix_roles
from accc.passes.thread_tiling import finish, fused_dims, in_registers, on_threads, store_lanes
from accc.runtime.formats import width
from accc.targets.backends.cuda import SETTINGS
from accc.targets.gpu import Gpu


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
                Rewriter.replace_op(nest, on_threads(operator, self.multiprocessors))

    def _unit(self, format: str) -> str:
        if format == "float32":
            return "mma_tf32" if self.tf32 else "mma_3xtf32"
        return "wgmma" if Gpu(self.arch).has_wgmma else "mma"

    def _on_tensor_cores(self, operator: Operator, roles: Roles) -> lt.NestOp:
        reduced = sorted(operator.reductions, key=lambda dim: dim == roles.depth)
        batch = {"g": roles.shared} if roles.shared else {}
        operator = fused_dims(
            operator, {**batch, "m": roles.rows, "n": roles.columns}, {"k": reduced}
        )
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
            lanes = gcd(store_lanes(operator), extents["n"])
            with b.inside(reduction.finish), b.loop("m", 1, "thread"), b.loop("n", lanes, "thread"):
                finish(b, [in_registers(b, accumulator)])
        return b.nest
