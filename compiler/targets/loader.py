"""Reads target files. Built-in targets are such files, and hold their back end's defaults."""

import os
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any, Generic, Self, TypeVar

from accc.runtime.artifact import backend_named
from accc.runtime.errors import Error, suggestion
from accc.targets.cuda.settings import CudaSettings
from accc.targets.fpga.settings import FpgaSettings
from accc.targets.mlir.settings import MlirSettings
from accc.targets.npu.settings import NpuSettings
from accc.targets.offload import settings as offload
from accc.targets.opencl.settings import OpenclSettings
from accc.targets.settings import Settings

_BACKENDS = Path(__file__).parent.with_name("backends")
_ENTRY_POINTS = "accc.targets"
SETTINGS: Mapping[str, type[Settings]] = {
    kind.BACKEND: kind
    for kind in (
        *(CudaSettings, FpgaSettings, MlirSettings),
        *(NpuSettings, offload.OffloadSettings, OpenclSettings),
    )
}

S_co = TypeVar("S_co", bound=Settings, covariant=True)


@dataclass(frozen=True)
class Target(Generic[S_co]):
    """`code` has the Python file of each accelerator that is not built in."""

    name: str
    settings: S_co
    code: Mapping[str, Path] = field(default_factory=dict, compare=False)

    @property
    def backend(self) -> str:
        return self.settings.BACKEND

    def describe(self) -> dict[str, Any]:
        """Everything about the target, as a target file would say it."""
        return {"name": self.name, "backend": self.backend, **self.settings.as_dict()}

    @staticmethod
    def from_description(description: Mapping[str, Any], origin: str) -> "Target[Any]":
        given = {key.lower(): value for key, value in description.items()}
        if len(given) < len(description):
            raise Error(f"{origin} gives a key twice, in different letter cases")
        name, backend = str(given.pop("name", "custom")), str(given.pop("backend", "")).lower()
        if (kind := SETTINGS.get(backend_named(backend))) is None:
            raise Error(f"{origin} needs `backend = ...`; {suggestion(backend, SETTINGS)}")
        defaults = kind.defaults(given, lambda each: _read(builtin_file(each)))
        return Target(name, defaults).changed(given, origin)

    def changed(self, settings: Mapping[str, Any], origin: str) -> Self:
        parsers, values = self.settings.parsers(), {}
        for given, value in settings.items():
            key, dot, inner = given.strip().partition(".")
            key, table = key.lower(), self.settings.table(key.lower())
            if dot and table is None:
                key = given.strip().lower()
            if key not in parsers:
                raise Error(
                    f"{origin}: the target {self.name!r} has no setting {given!r}; "
                    + suggestion(key, parsers)
                )
            try:
                if table is None:
                    values[key] = parsers[key](value)
                else:
                    entries = {inner: value} if dot else value
                    values[key] = parsers[key](entries, values.get(key, table))
            except ValueError as error:
                shown = (
                    ""
                    if table is not None and isinstance(value, Mapping)
                    else f" cannot be {value!r}"
                )
                raise Error(f"{origin}: {given.strip() if dot else key}{shown}: {error}") from None
        return replace(self, settings=self.settings.replaced(values))

    def resolved(self) -> Self:
        return replace(self, settings=self.settings.resolved())


@cache
def _builtin_files() -> dict[str, Path]:
    return {path.stem: path for path in _BACKENDS.glob("*/*.toml")}


def builtin_names() -> list[str]:
    return sorted(_builtin_files())


def builtin_file(name: str) -> Path:
    """The file of a target that is built in, or that a package has registered."""
    if name.lower() in builtin_names():
        return _builtin_files()[name.lower()]
    from importlib.metadata import entry_points

    registered = {point.name.lower(): point for point in entry_points(group=_ENTRY_POINTS)}
    if name.lower() not in registered:
        raise Error(
            f"{name!r} is neither a built-in target nor a file; "
            + suggestion(name.lower(), [*builtin_names(), *registered])
        )
    try:
        return Path(registered[name.lower()].load())
    except Exception as error:  # it runs another package's code
        raise Error(
            f"the entry point of {name!r} must give a target file's path: {error}"
        ) from error


def _read(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(path.read_text("utf-8-sig"))
    except (OSError, ValueError, RecursionError) as error:
        raise Error(f"cannot read the target file {path}, as TOML in UTF-8: {error}") from error


def files_named_by(path: Path) -> list[Path]:
    """The Python file and the formats file of a target file, as paths beside it."""
    named = (x for key, x in _read(path).items() if key.lower() in ("python", "formats"))
    return [path.parent / name for name in named if isinstance(name, str) and name]


def load_target(
    target: str | os.PathLike[str], settings: Mapping[str, Any] | None = None
) -> Target[Any]:
    """A named target, a target file, or several joined by commas, with some settings changed."""
    name = os.fspath(target)
    is_file = name.lower() not in builtin_names() and os.path.isfile(name)
    if "," in name and not is_file:
        parts = [load_target(part.strip()) for part in name.split(",")]
        joined = Target.from_description(offload.joined(name, [x.describe() for x in parts]), name)
        code = {key: path for part in parts for key, path in part.code.items()}
        return replace(joined, code=code).changed(settings or {}, "--set")
    path = Path(name) if is_file else builtin_file(name)
    description = _read(path)
    if "name" not in map(str.lower, description):
        description["name"] = path.stem
    code = offload.take_python(description, path)
    described = Target.from_description(description, str(path))
    return replace(described, code=code).changed(settings or {}, "--set").resolved()
