"""looptree-choose-sparse"""

from dataclasses import dataclass, replace

import numpy as np
from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import BlockArgument, Operation, SSAValue
from xdsl.passes import ModulePass
from xdsl.utils.exceptions import PassFailedException

from accc.dialects import looptree as lt
from accc.dialects import program
from accc.dialects.attributes import bytes_of
from accc.dialects.looptree.contraction import (
    Roles,
    chunk_elements,
    has_rows_last,
    is_chunked,
    matrix_roles,
)
from accc.dialects.looptree.operator import Access, Operator, read_operator
from accc.dialects.weights import Weights, weights_of
from accc.passes.cuda import families, hopper, staged
from accc.passes.cuda.family import DRAM_BYTES_PER_CYCLE
from accc.passes.cuda.matrix import Sizes, as_matrix, result_bytes
from accc.passes.cuda.phases import phases_of
from accc.passes.cuda.shared_inputs import CHUNKS, PLANES, Reader, SharedInput, fastest_together
from accc.passes.cuda.tile_gpu import checked_gpu
from accc.runtime.integers import round_up
from accc.targets.cuda.gpu import Gpu
from accc.targets.cuda.notes import SPARSITY, kind_of, wants_rows_last
from accc.targets.cuda.settings import sparse_choice
from accc.targets.cuda.sparse import MAX_TAPS
from accc.targets.cuda.weights import is_two_in_four, weight_matrix

# A layer with fewer zeros than this is dense, whatever is asked for.
_LEAST_ZEROS = 0.1
# BLOCKED has an instruction for each non-zero; more than this take too long to compile.
_MOST_INSTRUCTIONS = 1 << 20
# Estimates and measurements are of a kernel that runs again and again. After other layers,
# BLOCKED's long code is in no instruction cache, nor are the weights of few rows in L1, and dense
# weights have yet to arrive.
_COLD_CYCLES = {"blocked": 6500, "few_rows": 1200, "dense": 1000, "2:4": 1000}
_LAUNCH_CYCLES = 2000


@dataclass(frozen=True)
class Choices(Reader):
    """A pruned layer's non-zeros, and the estimated cycles of each kernel that can compute it.

    The cycles include an `overhead` that a kernel timed alone does not show: of giving its tensors
    its layout, and of fetching its code.
    """

    nonzeros: int
    zeros: float
    overhead: dict[str, float]

    def note(self, kernel: str, reason: str) -> dict[str, object]:
        reason = f"{self.zeros:.0%} of the weights are zero; {reason}"
        form = {"kernel": "tiled", "few_rows": 1} if kernel == "few_rows" else {"kernel": kernel}
        return {**form, "nonzeros": self.nonzeros, "reason": reason}


def pruned_layers(ctx: Context, module: ModuleOp, gpu: Gpu, tf32: bool) -> dict[Operation, Choices]:
    """The products with pruned weights that have no kernel yet."""
    weights, nests = weights_of(ctx, module), program.main_block(module).ops
    products = {nest: x for nest in nests if (x := read_operator(nest)) and matrix_roles(x)}
    inputs: dict[SSAValue, SharedInput] = {}
    pruned: dict[Operation, Choices] = {}
    for nest, operator in products.items():
        shared = _shared_input(operator, inputs)
        if SPARSITY not in nest.attributes and (
            found := _choices(operator, weights, gpu, tf32, alone=len(products) == 1)
        ):
            pruned[nest] = replace(found, input=shared)
        elif shared:
            shared.wanted.add(_layout(operator, kind_of(operator)))
    return pruned


def _shared_input(operator: Operator, known: dict[SSAValue, SharedInput]) -> SharedInput | None:
    """The input, if its readers decide between planes and chunks of channels."""
    access, roles = operator.inputs[0], matrix_roles(operator)
    if not (roles and roles.depth and access.source) or isinstance(access.source, BlockArgument):
        return None
    whole = operator.extents[roles.depth] % chunk_elements(operator) == 0
    if not whole or is_chunked(operator, access, roles.depth):
        return None
    if access.source not in known:
        wanted: set[str | None] = {PLANES} if _is_wanted_as_it_is(access.source) else set()
        known[access.source] = SharedInput(_copy_cycles(access.source), wanted)
    return known[access.source]


def _is_wanted_as_it_is(tensor: SSAValue) -> bool:
    """As a model's output is, or a matmul's input whose last axis is reduced."""
    for use in tensor.uses:
        view = use.operation
        if not isinstance(view, lt.ViewOp) or (reader := read_operator(view.nest)) is None:
            return True
        roles = matrix_roles(reader)
        if roles and any(
            x.source is tensor and is_chunked(reader, x, roles.depth) for x in reader.inputs
        ):
            return True
    return False


def _layout(operator: Operator, kind: str) -> str | None:
    roles = matrix_roles(operator)
    if wants_rows_last(operator, roles.depth if roles else None, kind):
        return PLANES
    return CHUNKS if kind in ("dense", "2:4") else None


def _choices(
    operator: Operator, weights: Weights, gpu: Gpu, tf32: bool, alone: bool
) -> Choices | None:
    roles = matrix_roles(operator)
    source = operator.inputs[1].source if roles else None
    if roles is None or source is None or (array := weights.constant(source)) is None:
        return None
    if array.itemsize == 1 or np.count_nonzero(array) > (1 - _LEAST_ZEROS) * array.size:
        return None
    matrix = as_matrix(operator, roles, roles.depth)
    values = weight_matrix(matrix.inputs[1], matrix.extents, array)
    nonzeros, sizes, format = int(np.count_nonzero(values)), Sizes.of(matrix), array.dtype.name

    listed = {"dense": list(staged.candidates(sizes, staged.unit_for(format, gpu, tf32), gpu))}
    if gpu.has_wgmma:
        units = {"dense": hopper.unit_for(format, tf32)}
        if format != "float32" and sizes.k >= 32 and is_two_in_four(values):
            units["2:4"] = hopper.SPARSE
        runs = _in_runs(operator, roles, sizes)
        for kernel, unit in units.items():
            seen = runs if kernel == "dense" else sizes
            found = hopper.candidates(seen, unit, hopper.useful_depths(seen, unit), gpu)
            listed[kernel] = list(found)
    if roles.depth is not None:
        for kernel in ("tiled", "few_rows"):
            listed[kernel] = families.sparse_candidates(matrix, kernel, nonzeros, gpu)
        if phases := phases_of(operator, roles):
            matrix = as_matrix(phases.operator, roles, roles.depth)
        if nonzeros <= _MOST_INSTRUCTIONS and matrix.extents["t"] <= MAX_TAPS:
            laid_out = _channels_last(matrix)
            listed["blocked"] = families.sparse_candidates(laid_out, "blocked", nonzeros, gpu)
    cold = {} if alone else _COLD_CYCLES
    overhead = {k: _packing(operator, roles, k) + cold.get(k, 0) for k in listed}
    cycles = {k: min(x.cycles for x in found) + overhead[k] for k, found in listed.items() if found}
    layouts = {kind: _layout(operator, kind) for kind in cycles}
    return Choices(cycles, layouts, None, nonzeros, 1 - nonzeros / values.size, overhead)


def _in_runs(operator: Operator, roles: Roles, sizes: Sizes) -> Sizes:
    """Few channels are packed for TMA so that a filter's whole row is one run."""
    taps = [n for dim, n in operator.reductions.items() if dim != roles.depth]
    if roles.shared or not taps or sizes.k >= chunk_elements(operator):
        return sizes
    return replace(sizes, t=sizes.t // taps[-1], k=taps[-1] * round_up(sizes.k, 4))


def _channels_last(matrix: Operator) -> Operator:
    """The product with the layouts that its tensors will get, unless they are a model's inputs."""
    a, b = matrix.inputs

    def rotated(access: Access, dims: set[str]) -> Access:
        last = [bool(index.variables & dims) for index in access.indices]
        return access.permuted(sorted(range(len(last)), key=last.__getitem__))

    if isinstance(a.source, BlockArgument):
        return matrix
    if a.format == "float32" and matrix.extents["k"] % 4 == 0:
        a = rotated(a, {"g", "k"})
    return replace(matrix, inputs=(a, b), output=rotated(matrix.output, {"g", "n"}))


def _packing(operator: Operator, roles: Roles, kernel: str) -> float:
    """A model's input is copied, as is one that is not in the planes that a kernel wants.

    Other tensors are written as wanted, but TILED's transposed.
    """
    access = operator.inputs[0]
    assert access.source is not None
    wanted, given = _layout(operator, kernel), isinstance(access.source, BlockArgument)
    planar, chunked = has_rows_last(access, roles), is_chunked(operator, access, roles.depth)
    unfit = (wanted == PLANES and not planar) or (wanted == CHUNKS and given and not chunked)
    if unfit or (kernel == "blocked" and phases_of(operator, roles)):
        return _copy_cycles(access.source)
    moved = bytes_of(access.source) + result_bytes(operator)
    return (_LAUNCH_CYCLES / 4 + moved / DRAM_BYTES_PER_CYCLE) * (kernel == "tiled" and not given)


def _copy_cycles(tensor: SSAValue) -> float:
    return _LAUNCH_CYCLES + 2 * bytes_of(tensor) / DRAM_BYTES_PER_CYCLE


@dataclass(frozen=True)
class ChooseSparsePass(ModulePass):
    """Give each product with pruned weights a dense, 2:4, TILED or BLOCKED kernel, and the reason.

    `sparse=auto` takes the best estimate. A nest that has its choice already keeps it.
    """

    name = "looptree-choose-sparse"
    sparse: str = "auto"
    arch: str = "sm_90a"
    multiprocessors: int = 132
    tf32: bool = False

    def apply(self, ctx: Context, op: ModuleOp) -> None:
        gpu = checked_gpu(self.arch, self.multiprocessors)
        try:
            sparse_choice(self.sparse)
        except ValueError as error:
            raise PassFailedException(f"sparse: {error}") from error
        layers = pruned_layers(ctx, op, gpu, self.tf32)
        for nest, best in fastest_together(layers).items():
            nest.attributes[SPARSITY] = program.to_attribute(self._choose(layers[nest], best))

    def _choose(self, choices: Choices, best: str) -> dict[str, object]:
        cycles, asked = choices.cycles, "dense" if self.sparse == "never" else self.sparse
        if forms := cycles.keys() & {asked, "few_rows" if asked == "tiled" else asked}:
            return choices.note(
                min(sorted(forms), key=cycles.__getitem__), f"sparse={self.sparse} is set"
            )
        if asked != "auto":  # the other readers of its input do not take their best
            best = choices.fastest()
        listed = ", ".join(f"{kernel} {time / cycles[best]:.2f}" for kernel, time in cycles.items())
        refusal = "" if asked == "auto" else f"the layer does not fit the {asked} kernel; "
        saving = "" if best == choices.fastest() else "; this saves a copy of a shared input"
        return choices.note(best, f"{refusal}estimated times are {listed}{saving}")
