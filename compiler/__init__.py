"""accc: a compiler from ONNX models to DNN accelerators.

Names load on first use, so that `import accc.runtime` needs none of the compiler's packages.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from accc import runtime, tuning
    from accc.driver.compile import Program, compile
    from accc.runtime.errors import Error

__all__ = ["Error", "Program", "compile", "runtime", "tuning"]
__version__ = "0.1.0"

_HOMES = {
    "Error": "accc.runtime.errors",
    "Program": "accc.driver.compile",
    "compile": "accc.driver.compile",
}


def __getattr__(name: str) -> Any:
    if name in ("runtime", "tuning"):
        return import_module(f"accc.{name}")
    if name in _HOMES:
        return getattr(import_module(_HOMES[name]), name)
    raise AttributeError(f"module 'accc' has no attribute {name!r}")
