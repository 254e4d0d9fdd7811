"""Kernels whose threads each compute a small box of results from windows held in registers.

They serve depthwise convolutions and pooling, where neighbouring results share inputs, and
transpositions, where a box lets both the loads and the stores be wide.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from math import gcd, prod

from xdsl.ir import SSAValue

from accc.dialects import looptree as lt
from accc.dialects.index import Index, unflatten
from accc.dialects.looptree.contraction import storage_order
from accc.dialects.looptree.operator import Access, NestBuilder, Operator
from accc.passes.cuda.family import DRAM_BYTES_PER_CYCLE, Candidate, Config, soft_max
from accc.passes.cuda.matrix import moved_bytes
from accc.passes.looptree.thread_tiling import add_leaf, store_lanes
from accc.runtime.formats import width
from accc.targets.cuda.gpu import Gpu

_THREADS = 128
_MAX_TAPS = 81
_MAX_WORK = 2560
_MAX_WINDOW = 512
_MANY = 1 << 20


def _reach(access: Access, sizes: Mapping[str, int]) -> list[int]:
    """The lengths of the window that a box of these sizes reads."""
    return [
        1 + sum(c * (sizes.get(str(dim), 1) - 1) for dim, c in index.terms)
        for index in access.indices
    ]


def _is_plain(operator: Operator) -> bool:
    accesses = operator.inputs + operator.prologue_operands + operator.epilogue_operands
    small = prod(operator.reductions.values()) <= _MAX_TAPS and not operator.ordered
    return bool(operator.dims and accesses and small) and not any(
        x.lookups or not all(i.is_linear and all(c > 0 for _, c in i.terms) for i in x.indices)
        for x in accesses
    )


def _boxed_dims(operator: Operator) -> list[str]:
    """The output's fastest dimension, then up to two along which the inputs overlap."""
    *others, fastest = storage_order(operator)
    windows = [i.variables for x in operator.inputs for i in x.indices]
    sliding = {dim for dims in windows if dims & operator.reductions.keys() for dim in dims}
    chosen = [dim for dim in reversed(others) if dim in sliding][:2]
    return [fastest, *chosen] if chosen else []


def _crossing(operator: Operator) -> tuple[str, list[str]] | None:
    """If an input is stored in another order than the output: what a thread's vector runs along,
    which is the fastest dimension of one of them, and the order of the other."""
    written = storage_order(operator)
    # Where one thread takes the whole of the fastest dimension, its neighbours already read on.
    if operator.dims[written[-1]] <= store_lanes(operator):
        return None
    for access in operator.inputs + operator.epilogue_operands:
        dims = [d for index in access.indices for d in sorted(index.variables & {*written})]
        if len(read := list(dict.fromkeys(dims))) == len(written) and read[-1] != written[-1]:
            sides = (written[-1], read), (read[-1], written)
            return max(sides, key=lambda x: (gcd(operator.dims[x[0]], 16), operator.dims[x[0]]))
    return None


def _transposing_box(operator: Operator, along: str, order: Sequence[str]) -> dict[str, int]:
    box = {along: gcd(store_lanes(operator), operator.dims[along])}
    if operator.function is None and prod(operator.dims.values()) >= _MANY:
        box[order[-1]] = gcd(4, operator.dims[order[-1]])
    return box


def slides(operator: Operator) -> bool:
    """Whether neighbouring results share inputs, which lie in the results' order."""
    return _is_plain(operator) and not _crossing(operator) and bool(_boxed_dims(operator))


def candidates(operator: Operator, gpu: Gpu) -> Iterator[Candidate]:
    if not _is_plain(operator):
        return
    if crossing := _crossing(operator):
        sizes = {**_transposing_box(operator, *crossing), **operator.reductions}
        if (
            max(prod(_reach(x, sizes)) for x in operator.inputs + operator.epilogue_operands)
            <= _MAX_WINDOW
        ):
            yield Candidate({"kernel": "transpose"}, cycles(operator, sizes, gpu))
        return
    if not (dims := _boxed_dims(operator)):
        return
    taps = prod(operator.reductions.values())
    extents = [operator.dims[dim] for dim in dims]
    widest = gcd(store_lanes(operator), extents[0])
    # Large filters gain more from a larger box than from wider loads.
    least = min(widest, 4) if width(operator.inputs[0].format) == 1 else 1  # bytes go by words
    choices = [sorted({max(widest // n, least) for n in (1, 2, 4) if n < 4 or taps > 9})]
    choices += [[n for n in range(1, 17) if extent % n == 0] for extent in extents[1:]]
    for box in product(*choices):
        sizes = {**dict(zip(dims, box, strict=True)), **operator.reductions}
        windows = [prod(_reach(x, sizes)) for x in operator.inputs + operator.epilogue_operands]
        if prod(box) * taps <= _MAX_WORK and max(windows) <= _MAX_WINDOW and prod(box) <= 64:
            config = dict(zip(("lanes", "across", "down"), box, strict=False))
            yield Candidate({"kernel": "window", **config}, cycles(operator, sizes, gpu))


@dataclass(frozen=True)
class ThreadWork:
    """For one box: a warp's `instructions`, L1's cycles for its `loads`, and its `registers`."""

    instructions: float
    loads: float
    registers: float


def thread_work(operator: Operator, sizes: Mapping[str, int]) -> ThreadWork:
    results = prod(sizes.get(dim, 1) for dim in operator.dims)
    loads, loaded = 0.0, 0.0
    for access in operator.inputs + operator.epilogue_operands:
        reach, size = _reach(access, sizes), width(access.format)
        # Padding that all threads meet alike is known when the kernel is compiled.
        whole = (
            all(sizes.get(x) == operator.extents[x] for x in i.variables) for i in access.indices
        )
        reach = [min(n, x) if w else n for n, x, w in zip(reach, access.shape, whole, strict=True)]
        last = next(
            (n for n, x in zip(reach[::-1], access.indices[::-1], strict=True) if x.terms), 1
        )
        loads += prod(reach) / gcd(last, 16 // size)
        loaded += prod(reach) * size
    arithmetic = results * (prod(operator.reductions.values()) + len(operator.body.steps))
    instructions = 60 + arithmetic + 4 * loads + loaded / 2
    return ThreadWork(instructions, loads + loaded / 3, results + loaded / 8 + 24)


def cycles(operator: Operator, sizes: Mapping[str, int], gpu: Gpu) -> float:
    boxes = prod(n / sizes.get(dim, 1) for dim, n in operator.dims.items())
    work, warps = thread_work(operator, sizes), boxes / 32 / gpu.multiprocessors
    crowding = 1 + max(work.registers - 104, 0) / 160  # registers cost resident warps
    busy = warps * soft_max(work.instructions / 4, work.loads) * crowding
    dram = moved_bytes(operator) / DRAM_BYTES_PER_CYCLE
    return 3000 + soft_max(busy, 2.5 * work.instructions, dram, power=2)


def box_of(operator: Operator, config: Config) -> dict[str, int]:
    steps = (config[key] for key in ("lanes", "across", "down") if key in config)
    return dict(zip(_boxed_dims(operator), steps, strict=True))


def build(operator: Operator, config: Config) -> lt.NestOp:
    return _nest(operator, box_of(operator, config), storage_order(operator))


def build_transposing(operator: Operator) -> lt.NestOp:
    """A warp covers 4 vectors by 8 positions, so that it reads and writes whole sectors."""
    crossing = _crossing(operator)
    assert crossing is not None
    along, order = crossing
    box = _transposing_box(operator, along, order)
    return _nest(operator, box, order, (along, gcd(4, operator.dims[along] // box[along])))


def _nest(
    operator: Operator,
    box: Mapping[str, int],
    order: Sequence[str],
    first: tuple[str, int] = ("", 1),
) -> lt.NestOp:
    """Threads take the boxes in `order`, but before that a few along the dimension `first`."""
    along, few = first
    counts = [
        operator.dims[dim] // box.get(dim, 1) // (few if dim == along else 1) for dim in order
    ]
    item = next(dim for dim in ("i", "item", "item0") if dim not in operator.extents)
    inner = {dim: box[dim] for dim in storage_order(operator) if box.get(dim, 1) > 1}
    dims = {item: prod(counts) * few, **inner}
    *digits, lowest = unflatten(Index.of(item), [*counts, few], dims)
    values = {
        dim: (digit * few + lowest if dim == along else digit) * box.get(dim, 1)
        + (dim if dim in inner else 0)
        for dim, digit in zip(order, digits, strict=True)
    }
    operator = operator.reindexed(dims, operator.reductions, values)
    b = NestBuilder(operator, _THREADS)

    def epilogue(*sums: SSAValue) -> None:
        epilogue_operands = [
            b.copy(view, b.buffer_like(view, "registers")) for view in b.epilogue_operands
        ]
        result = b.buffer(list(dims), "registers", operator.body.result, "out_reg")
        b.map([*sums, *epilogue_operands], result)
        b.copy(result, b.output)

    with b.loop(item, _THREADS, "grid"), b.loop(item, 1, "thread"):
        if operator.function is None:
            epilogue()
            return b.nest
        accumulator = b.buffer(list(dims), "registers", operator.accumulator, "acc")
        reduction = b.accumulate(accumulator)
        with b.inside(reduction.body):
            add_leaf(b, lambda x: b.copy(x, b.buffer_like(x, "registers")), accumulator)
        with b.inside(reduction.epilogue):
            epilogue(accumulator)
    return b.nest
