"""looptree-choose-sparse"""

from dataclasses import dataclass, replace

import numpy as np
from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import BlockArgument, Operation
from xdsl.passes import ModulePass
from xdsl.utils.exceptions import PassFailedException

from accc.dialects import program
from accc.dialects.attributes import bytes_of
from accc.dialects.looptree.operator import Access, Operator, read_operator
from accc.dialects.weights import Weights, weights_of
from accc.passes.contraction import Roles, has_rows_last, is_chunked, matrix_roles
from accc.passes.gpu import families, hopper, staged
from accc.passes.gpu.family import DRAM_BYTES_PER_CYCLE, SPARSITY
from accc.passes.gpu.matrix import Sizes, as_matrix, is_two_in_four, result_bytes, weight_matrix
from accc.passes.tile_gpu import checked_gpu
from accc.targets.backends.cuda import SETTINGS
from accc.targets.gpu import Gpu

# A layer with fewer zeros than this is dense, whatever is asked for.
_LEAST_ZEROS = 0.1
# BLOCKED has an instruction for each non-zero; more than this take too long to compile.
_MOST_INSTRUCTIONS = 1 << 20
# It also keeps an address for each tap in a register.
_MOST_TAPS = 49
# Estimates and measurements are of a kernel that runs again and again. After other layers,
# BLOCKED's long code is in no instruction cache, nor are the weights of few rows in L1.
_COLD_CYCLES = {"blocked": 6500, "few_rows": 1200}
_LAUNCH_CYCLES = 2000


@dataclass(frozen=True)
class Choices:
    """A pruned layer's non-zeros, and the estimated cycles of each kernel that can compute it.

    The cycles include an `overhead` that a kernel timed alone does not show: of giving its tensors
    its layout, and of fetching its code.
    """

    nonzeros: int
    zeros: float
    cycles: dict[str, float]
    overhead: dict[str, float]

    def note(self, kernel: str, reason: str) -> dict[str, object]:
        reason = f"{self.zeros:.0%} of the weights are zero; {reason}"
        form = {"kernel": "tiled", "few_rows": 1} if kernel == "few_rows" else {"kernel": kernel}
        return {**form, "nonzeros": self.nonzeros, "reason": reason}


def pruned_layers(ctx: Context, module: ModuleOp, gpu: Gpu, tf32: bool) -> dict[Operation, Choices]:
    """The products with pruned weights that have no kernel yet."""
    weights, nests = weights_of(ctx, module), program.main_block(module).ops
    products = {nest: x for nest in nests if (x := read_operator(nest)) and matrix_roles(x)}
    return {
        nest: found
        for nest, operator in products.items()
        if SPARSITY not in nest.attributes
        and (found := _choices(operator, weights, gpu, tf32, alone=len(products) == 1))
    }


def _choices(
    operator: Operator, weights: Weights, gpu: Gpu, tf32: bool, alone: bool
) -> Choices | None:
    roles = matrix_roles(operator)
    source = operator.inputs[1].source if roles else None
    if roles is None or source is None or (array := weights.constant(source)) is None:
        return None
    if np.count_nonzero(array) > (1 - _LEAST_ZEROS) * array.size:
        return None
    matrix = as_matrix(operator, roles, roles.depth)
    values = weight_matrix(matrix.inputs[1], matrix.extents, array)
    nonzeros, sizes, format = int(np.count_nonzero(values)), Sizes.of(matrix), array.dtype.name

    listed = {"dense": list(staged.candidates(sizes, staged.unit_for(format, gpu, tf32), gpu))}
    if gpu.has_wgmma:
        units = {"dense": hopper.unit_for(format, tf32)}
        if format != "float32" and sizes.k >= 32 and is_two_in_four(values):
            units["2:4"] = hopper.SPARSE
        for kernel, unit in units.items():
            found = hopper.candidates(sizes, unit, hopper.useful_depths(sizes, unit), gpu)
            listed[kernel] = list(found)
    if roles.depth is not None:
        compiles = nonzeros <= _MOST_INSTRUCTIONS and sizes.t <= _MOST_TAPS
        for kernel in ["tiled", "few_rows", *["blocked"] * compiles]:
            laid_out = _channels_last(matrix) if kernel == "blocked" else matrix
            listed[kernel] = families.sparse_candidates(laid_out, kernel, nonzeros, gpu)
    cold = {} if alone else _COLD_CYCLES
    overhead = {k: _packing(operator, roles, k) + cold.get(k, 0) for k in listed}
    cycles = {k: min(x.cycles for x in found) + overhead[k] for k, found in listed.items() if found}
    return Choices(nonzeros, 1 - nonzeros / values.size, cycles, overhead)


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
    """A model's input is copied. Other tensors are written as wanted, but TILED's transposed."""
    access = operator.inputs[0]
    if kernel == "few_rows":
        return 0
    if not isinstance(access.source, BlockArgument):
        assert access.source is not None
        moved = bytes_of(access.source) + result_bytes(operator)
        return (_LAUNCH_CYCLES / 4 + moved / DRAM_BYTES_PER_CYCLE) * (kernel == "tiled")
    planar, chunked = has_rows_last(access, roles), is_chunked(operator, access, roles.depth)
    if {"tiled": planar, "blocked": planar or chunked}.get(kernel, chunked):
        return 0
    return _LAUNCH_CYCLES + 2 * bytes_of(access.source) / DRAM_BYTES_PER_CYCLE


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
            SETTINGS["sparse"](self.sparse)
        except ValueError as error:
            raise PassFailedException(f"sparse: {error}") from error
        for nest, choices in pruned_layers(ctx, op, gpu, self.tf32).items():
            nest.attributes[SPARSITY] = program.to_attribute(self._choose(choices))

    def _choose(self, choices: Choices) -> dict[str, object]:
        cycles, asked = choices.cycles, "dense" if self.sparse == "never" else self.sparse
        if forms := cycles.keys() & {asked, "few_rows" if asked == "tiled" else asked}:
            return choices.note(
                min(sorted(forms), key=cycles.__getitem__), f"sparse={self.sparse} is set"
            )
        best = min(cycles, key=cycles.__getitem__)
        listed = ", ".join(f"{kernel} {time / cycles[best]:.2f}" for kernel, time in cycles.items())
        refusal = "" if asked == "auto" else f"the layer does not fit the {asked} kernel; "
        return choices.note(best, f"{refusal}estimated times are {listed}")
