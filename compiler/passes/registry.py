"""accc's dialects and passes by name, for `accc-opt` and the `xdsl.universe` entry point."""

from collections.abc import Callable, Iterator
from importlib import import_module
from typing import TypeVar

from xdsl.ir import Dialect
from xdsl.passes import ModulePass
from xdsl.universe import Universe

from accc.dialects.accel import ACCEL
from accc.dialects.cuda import CUDA
from accc.dialects.looptree import LOOPTREE
from accc.dialects.nn import NN
from accc.runtime.discovery import modules_of

T = TypeVar("T")


def _passes(package: str) -> Iterator[type[ModulePass]]:
    """Every named pass that a module of the package, or of its subpackages, defines.

    One that is not `TEXTUAL` has options that no command line can give.
    """
    for name in modules_of(package):
        module = import_module(f"{package}.{name}")
        if hasattr(module, "__path__"):
            yield from _passes(module.__name__)
        for value in vars(module).values():
            own = isinstance(value, type) and value.__module__ == module.__name__
            named = own and issubclass(value, ModulePass) and "name" in vars(value)
            if named and getattr(value, "TEXTUAL", True):
                yield value


def _factory(value: T) -> Callable[[], T]:
    return lambda: value


DIALECTS: dict[str, Callable[[], Dialect]] = {
    d.name: _factory(d) for d in (NN, LOOPTREE, ACCEL, CUDA)
}
PASSES = {kind.name: _factory(kind) for kind in _passes("accc.passes")}
UNIVERSE = Universe(all_dialects=DIALECTS, all_passes=PASSES)
