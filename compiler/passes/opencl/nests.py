"""Builds the nest of a problem for one configuration."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, fields, replace
from math import gcd, prod
from typing import Any

from xdsl.ir import SSAValue

from accc.dialects import looptree as lt
from accc.dialects.attributes import IntAttr, format_of
from accc.dialects.looptree.config import is_weight
from accc.dialects.looptree.narrow import is_narrow
from accc.dialects.looptree.operator import Access, NestBuilder, in_registers
from accc.passes.looptree.thread_tiling import add_epilogue
from accc.passes.opencl import quads
from accc.passes.opencl.operands import Operands
from accc.passes.opencl.problem import Problem, reduction_order, runs, stride
from accc.targets.opencl.device import VECTOR_WIDTHS

METHODS = ("direct", "im2col", "winograd", "plain")


@dataclass(frozen=True)
class Config:
    """A work-group has `group_m` by `group_n` work-items, each with `item_m` by `item_n` results.

    `local` is how many steps of a product's reduction are staged in local memory at a time; in a
    transposition, any number but 0 stages the tile. `unroll` steps of a reduction share one loop
    iteration. The method `plain` has no parameters: each work-item computes one short vector.
    """

    method: str = "direct"
    group_m: int = 1
    group_n: int = 1
    item_m: int = 1
    item_n: int = 1
    vector: int = 1
    local: int = 0
    unroll: int = 1

    @staticmethod
    def checked(given: Mapping[str, Any]) -> "Config":
        names = [field.name for field in fields(Config)]
        for name, value in given.items():
            if name not in names:
                raise ValueError(f"there is no parameter {name}; choose from {', '.join(names)}")
            least = int(name != "local")
            if name != "method" and not (isinstance(value, int) and least <= value <= 1024):
                raise ValueError(f"{name} must be from {least} to 1024, not {value!r}")
        config = Config(**given)
        if config.method not in METHODS:
            raise ValueError(f"method must be one of {', '.join(METHODS)}, not {config.method!r}")
        if config.vector not in VECTOR_WIDTHS or config.item_n % config.vector:
            raise ValueError(f"vector must be one of {VECTOR_WIDTHS}, and divide item_n")
        return config


def packs_second_input(problem: Problem, item_m: Any, local: Any) -> Any:
    """Weights are packed for nothing. Anything else is packed if that is likely to pay."""
    second = problem.operator.inputs[1]
    strided = stride(problem.operator, second, problem.columns[-1]) != 1
    constant = is_weight(second) or is_narrow(second)
    return constant | ((local == 0) & (strided | (problem.sizes[1] > 8 * item_m)))


def build(problem: Problem, config: Config, operands: Operands) -> lt.NestOp:
    operator, reduced = problem.operator, reduction_order(problem.operator)
    together = config.group_n if config.group_m * config.group_n >= 32 or config.local else 1
    if config.method == "direct" and not config.local and quads.depth_of(problem):
        problem, reduced = quads.in_quads(problem, together * config.item_n, operands)
        operator = problem.operator
    elif problem.product:
        first, second = operator.inputs
        if config.method == "im2col":
            first = operands.unfolded(problem, reduced)
        elif not config.local:
            first = operands.padded(operator, first)
        if packs_second_input(problem, config.item_m, config.local):
            second = operands.in_panels(problem, reduced, together * config.item_n)
        problem = replace(problem, operator=(operator := replace(operator, inputs=(first, second))))
    staged = problem.product and config.local > 0
    groups = [reduced] if staged else runs(operator, reduced, operator.inputs)
    names = [f"k{i}" for i in range(len(groups) - 1)] + ["k"]
    within = {dim: [dim] for dim in operator.reductions.keys() & {quads.WITHIN}}
    fused = problem.fused(dict(zip(names, groups, strict=False)) | within)
    b = NestBuilder(fused, config.group_m * config.group_n)
    if config.vector > 1:
        b.nest.lanes = IntAttr(config.vector)
    # A product runs down a panel of its second input. Anything else follows its output.
    steps = {"m": config.group_m * config.item_m, "n": config.group_n * config.item_n}
    with ExitStack() as loops:
        loops.enter_context(b.loop("g", 1, "grid"))
        for dim in "nm" if problem.product else "mn":
            loops.enter_context(b.loop(dim, steps[dim], "grid"))
        if staged:
            _staged_product(b, config)
        else:
            _in_items(b, config, problem.transposed if config.local else [])
    return b.nest


@contextmanager
def _items(b: NestBuilder, config: Config) -> Iterator[None]:
    with b.loop("m", config.item_m, "thread"), b.loop("n", config.item_n, "thread"):
        yield


def _in_items(b: NestBuilder, config: Config, staged: Sequence[int]) -> None:
    """Each work-item does all of its own work, after any transposition through local memory."""
    for i in staged:
        b.epilogue_operands[i] = _stage(
            b, b.epilogue_operands[i], b.operator.epilogue_operands[i], ["m", "n"]
        )
    if staged:
        b.add(lt.BarrierOp.make())
    with _items(b, config):
        if b.operator.function is None:
            return add_epilogue(b, [])
        accumulator = b.buffer(["g", "m", "n"], "registers", b.operator.accumulator, "acc")
        reduction = b.accumulate(accumulator)
        with b.inside(reduction.body):
            _reduce(b, b.inputs, accumulator, b.operator.reductions, config.unroll)
        with b.inside(reduction.epilogue):
            add_epilogue(b, [accumulator])


def _staged_product(b: NestBuilder, config: Config) -> None:
    """The work-items fetch tiles of both inputs together, and keep their sums between barriers."""
    accumulator = b.buffer(["g", "m", "n"], "registers", b.operator.accumulator, "acc")
    reduction = b.accumulate(accumulator)
    with b.inside(reduction.body), b.loop("k", config.local):
        inputs = zip(b.inputs, b.operator.inputs, "mn", strict=True)
        tiles = [_stage(b, view, access, ["k", dim]) for view, access, dim in inputs]
        b.add(lt.BarrierOp.make())
        with _items(b, config):
            depth = min(config.local, b.operator.reductions["k"])
            _reduce(b, tiles, accumulator, {"k": depth}, config.unroll)
        b.add(lt.BarrierOp.make())
    with b.inside(reduction.epilogue), _items(b, config):
        add_epilogue(b, [accumulator])


def _stage(b: NestBuilder, view: SSAValue, access: Access, dims: Sequence[str]) -> SSAValue:
    """Copy a tile to local memory, with neighbouring work-items reading neighbouring elements."""
    slow, fast = sorted(dims, key=lambda dim: -(stride(b.operator, access, dim) or float("inf")))
    contiguous = stride(b.operator, access, fast) == 1
    lanes = gcd(4, access.shape[-1], b.operator.extents[fast]) if contiguous else 1
    tile = b.buffer(["g", *dims], "shared", format_of(view), f"{view.name_hint}_tile")
    with b.loop(slow, 1, "thread"), b.loop(fast, lanes, "thread"):
        b.copy(in_registers(b, view) if lanes > 1 and fast != dims[-1] else view, tile)
    return tile


def _reduce(
    b: NestBuilder,
    tiles: Sequence[SSAValue],
    accumulator: SSAValue,
    extents: Mapping[str, int],
    unroll: int,
) -> None:
    """The loops of a reduction, with its innermost `unroll` steps unrolled."""
    dims = [dim for dim in extents if dim != quads.WITHIN]
    with ExitStack() as loops:
        for position, dim in enumerate(dims):
            share = unroll // prod(extents[inner] for inner in dims[position + 1 :])
            if 1 < share < extents[dim]:
                loops.enter_context(b.loop(dim, share))
            loops.enter_context(b.loop(dim, 1, "unrolled" if share > 1 else None))
        words = quads.WITHIN in extents  # the instruction reads them where they are
        b.leaf(tiles if words else [in_registers(b, tile) for tile in tiles], accumulator)
