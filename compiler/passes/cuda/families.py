"""Every kernel that could compute an operator, and the nest of each."""

from math import prod

from accc.dialects import looptree as lt
from accc.dialects.looptree.contraction import is_chunked, matrix_roles, storage_order
from accc.dialects.looptree.narrow import is_narrow
from accc.dialects.looptree.operator import Operator, fused_dims
from accc.dialects.looptree.views import offset
from accc.dialects.program import note
from accc.passes.cuda import (
    attention,
    blocked,
    columns,
    few_rows,
    hopper,
    narrow,
    staged,
    tiled,
    windows,
)
from accc.passes.cuda.family import DRAM_BYTES_PER_CYCLE, Candidate, Config, soft_max
from accc.passes.cuda.matrix import Sizes, as_matrix, moved_bytes
from accc.passes.looptree.thread_tiling import on_threads
from accc.targets.cuda.gpu import WARP, Gpu
from accc.targets.cuda.notes import SPARSITY, kind_of

_SPARSE = {"tiled": tiled, "few_rows": few_rows, "blocked": blocked}
# An H200 starts a block every 1.2 ns, so one vector for each of 128 threads is half its bandwidth.
_ROUNDS = 4


def candidates(operator: Operator, gpu: Gpu, tf32: bool) -> list[Candidate]:
    """From the fastest to the slowest, by estimate. There is at least one."""
    if operator.softmax:
        unit = staged.unit_for(operator.inputs[0].format, gpu, tf32)
        return sorted(attention.candidates(operator, unit, gpu), key=lambda x: x.cycles)
    found = _products(operator, gpu, tf32) or list(columns.candidates(operator, gpu))
    found = found or list(windows.candidates(operator, gpu))
    plain = Candidate({"kernel": "threads"}, plain_cycles(operator, gpu))
    return sorted(found or [plain], key=lambda candidate: candidate.cycles)


def plain_cycles(operator: Operator, gpu: Gpu) -> float:
    work = prod(operator.extents.values()) / WARP / gpu.multiprocessors
    return 3000 + soft_max(work, moved_bytes(operator) / DRAM_BYTES_PER_CYCLE, power=2)


def _products(operator: Operator, gpu: Gpu, tf32: bool) -> list[Candidate]:
    if (roles := matrix_roles(operator)) is None:
        return []
    kernel, format = kind_of(operator), operator.inputs[0].format
    if kernel in _SPARSE:
        matrix = as_matrix(operator, roles, roles.depth)
        return sparse_candidates(matrix, kernel, note(operator, SPARSITY)["nonzeros"], gpu)
    matrix = as_matrix(operator, roles)
    channels = list(operator.reductions)[-1]
    if is_narrow(operator.inputs[1]):
        chunked = is_chunked(operator, operator.inputs[0], channels)
        return list(narrow.candidates(matrix, gpu, tf32)) if chunked else []
    sizes, found = Sizes.of(matrix), list[Candidate]()
    units = [hopper.unit_for(format, tf32), *[hopper.SPARSE] * (kernel == "2:4")]
    if operator.prologue:
        units = [hopper.PROLOGUE]
    for unit in units if gpu.has_wgmma else ():
        found += hopper.candidates(sizes, unit, hopper.depths(matrix, unit), gpu)
    if not found and all(is_chunked(operator, x, channels) for x in operator.inputs):
        found += staged.candidates(sizes, staged.unit_for(format, gpu, tf32), gpu)
    return found


def sparse_candidates(matrix: Operator, kernel: str, nonzeros: int, gpu: Gpu) -> list[Candidate]:
    density = nonzeros / prod(matrix.extents[dim] for dim in "gntk")
    return list(_SPARSE[kernel].candidates(matrix, density, gpu))


def build(operator: Operator, config: Config, gpu: Gpu) -> list[lt.NestOp]:
    """The last nest gives the result."""
    if config["kernel"] == "attention":
        return attention.build(operator, config, gpu)
    return [_build_one(operator, config, gpu)]


def _build_one(operator: Operator, config: Config, gpu: Gpu) -> lt.NestOp:
    kernel = config["kernel"]
    if kernel == "threads":
        return on_threads(_as_one_run(operator), gpu.multiprocessors, most_rounds=_ROUNDS)
    if kernel == "columns":
        return columns.build(operator, config)
    if kernel == "transpose":
        return windows.build_transposing(operator)
    if kernel == "window":
        return windows.build(operator, config)
    roles = matrix_roles(operator)
    assert roles is not None
    if kernel in _SPARSE:
        nest: lt.NestOp = _SPARSE[kernel].build(as_matrix(operator, roles, roles.depth), config)
        return nest
    builder = {"hopper": hopper.build, "staged": staged.build, "narrow": narrow.build}[kernel]
    return builder(as_matrix(operator, roles), config)


def _as_one_run(operator: Operator) -> Operator:
    """With one dimension, so that vectors may cross short rows, if large operands lie in step."""
    extents, size = operator.extents, prod(operator.output.shape)
    large = [x for x in operator.epilogue_operands if 2 * prod(x.shape) > size]
    positions = {offset(x, extents) for x in (*large, operator.output)}
    if operator.function or len(positions) > 1 or size != prod(extents.values()) or not extents:
        return operator
    return fused_dims(operator, {"i": storage_order(operator)}, {})
