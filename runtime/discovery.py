"""Packages whose modules are a table: adding a file adds a command, a pass or a back end."""

import pkgutil
from importlib import import_module


def modules_of(package: str) -> list[str]:
    """The names of a package's modules and subpackages, without importing them."""
    found = pkgutil.iter_modules(import_module(package).__path__)
    return sorted(module.name for module in found if not module.name.startswith("_"))
