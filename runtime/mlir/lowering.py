"""What the writer of model.mlir and those who run it agree on."""

from collections.abc import Sequence

from accc.runtime.errors import Error
from accc.runtime.formats import FLOAT8, width

MODEL = "model.mlir"
ENTRY = "model"
TAKE_FAULT = "take_fault"

# For LLVM 19 to 22. bfloat16 is expanded first, or folding would make calls to a support library.
_PASSES = (
    *("arith-expand{include-bf16=true}", "expand-strided-metadata", "lower-affine", "canonicalize"),
    *("convert-scf-to-cf", "convert-math-to-llvm", "convert-math-to-libm"),
    *("finalize-memref-to-llvm", "convert-arith-to-llvm", "convert-func-to-llvm"),
    *("convert-cf-to-llvm", "reconcile-unrealized-casts"),
)
PIPELINE = f"builtin.module({','.join(_PASSES)})"

_TYPES = {"bool": "i1", "bfloat16": "bf16", "float16": "f16", "float32": "f32", "float64": "f64"}


def scalar_type(format: str) -> str:
    """Upstream's integers are signless; its ops say how they are read."""
    if format == FLOAT8:
        raise Error(f"upstream MLIR cannot run {format} on a CPU; run nn-widen-float8 first")
    return _TYPES.get(format) or f"i{8 * width(format)}"


def memref_type(shape: Sequence[int], format: str) -> str:
    return f"memref<{''.join(f'{size}x' for size in shape)}{scalar_type(format)}>"
