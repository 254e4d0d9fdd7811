"""The settings of scratchpad accelerators of the `npu` family."""

from accc.runtime.errors import suggestion
from accc.targets import numerics
from accc.targets.settings import Parsers, count, parse_size

_ACCELERATOR_OPS = (
    *("conv", "matmul", "pool", "reduce", "elementwise"),
    *("transpose", "slice", "pad", "concat"),
)


def _ops(value: object) -> list[str]:
    items = value if isinstance(value, list | tuple) else str(value).split(",")
    words = [word for item in items if (word := str(item).strip().lower())]
    for word in words:
        if word not in _ACCELERATOR_OPS:
            raise ValueError(f"{word!r} is not an operation; {suggestion(word, _ACCELERATOR_OPS)}")
    return words


DEFAULTS = "npu"
SETTINGS: Parsers = {"buffer": parse_size, **numerics.SETTINGS, "ops": _ops, "effort": count(0)}
