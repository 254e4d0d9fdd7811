"""The settings that choose an accelerator's number formats, and the file of formats by node."""

import json
import os
import tomllib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from accc.runtime.errors import Error, suggestion
from accc.runtime.numbers.spec import Spec
from accc.targets.settings import one_of

FORMAT_VERSION = 1
ROLES = ("weights", "activations", "accumulator")
AUTO = "auto"
MOST_STORED_BITS = 16
_FLOATS = ("float32", "float16", "bfloat16")


def _spec(value: object) -> Spec:
    try:
        return Spec.parse(str(value))
    except Error as error:
        raise ValueError(str(error)) from None


def stored_format(value: object) -> str:
    spec = _spec(value)
    if not (str(spec) in _FLOATS or (spec.is_integer and spec.bits <= MOST_STORED_BITS)):
        raise ValueError(
            f"expected {', '.join(_FLOATS)}, or an integer or fixed-point format of up to "
            f"{MOST_STORED_BITS} bits, such as int8"
        )
    return str(spec)


def accumulator_format(value: object) -> str:
    word = str(value).strip().lower()
    if word not in (AUTO, *_FLOATS, *(f"int{bits}" for bits in (*range(8, 33), 64))):
        raise ValueError(f"expected {AUTO}, {', '.join(_FLOATS)}, int8 to int32, or int64")
    return word


def fixed_point(most_bits: int) -> Callable[[object], str]:
    def parse(value: object) -> str:
        spec = _spec(value)
        if spec.family != "fixed" or spec.is_open or spec.bits > most_bits:
            raise ValueError(
                f"expected fixed point of up to {most_bits} bits, as "
                "fixedBITS.FRACTION[:ROUNDING[:OVERFLOW]]"
            )
        return str(spec)

    return parse


@dataclass(frozen=True)
class NodeFormats:
    """Formats by role: the `default` ones, and those of named `nodes`."""

    default: Mapping[str, str] = field(default_factory=dict)
    nodes: Mapping[str, Mapping[str, str]] = field(default_factory=dict)

    @staticmethod
    def from_entries(entries: Iterable[str]) -> "NodeFormats":
        """From `ROLE=FORMAT` and `NODE.ROLE=FORMAT`, as targets and passes hold them."""
        default: dict[str, str] = {}
        nodes: dict[str, dict[str, str]] = {}
        for entry in entries:
            key, _, value = str(entry).rpartition("=")
            node, dot, role = key.rpartition(".")
            if role not in ROLES:
                raise ValueError(f"{role or entry!r} is not a role; {suggestion(role, ROLES)}")
            try:
                text = (accumulator_format if role == "accumulator" else stored_format)(value)
            except ValueError as error:
                raise ValueError(f"{key}: {error}") from None
            (nodes.setdefault(node, {}) if dot else default)[role] = text
        return NodeFormats(default, nodes)

    @staticmethod
    def read(path: Path) -> "NodeFormats":
        try:
            data = tomllib.loads(path.read_text("utf-8-sig"))
        except (OSError, ValueError, RecursionError) as error:
            raise ValueError(f"cannot read it as TOML in UTF-8: {error}") from None
        if (version := data.pop("format_version", None)) != FORMAT_VERSION:
            found = "none" if version is None else repr(version)
            raise ValueError(f"this accc reads format_version = {FORMAT_VERSION}; it has {found}")
        default, nodes = data.pop("default", {}), data.pop("nodes", {})
        tables = [default, *nodes.values()] if isinstance(nodes, dict) else [nodes]
        if data or not all(isinstance(table, dict) for table in tables):
            raise ValueError('expected only the tables [default] and [nodes."NAME"]')
        for key in (key for table in tables for key in table if key not in ROLES):
            raise ValueError(f"{key!r} is not a role; {suggestion(key, ROLES)}")
        return NodeFormats.from_entries(NodeFormats(default, nodes).entries())

    def entries(self) -> list[str]:
        return [f"{role}={text}" for role, text in self.default.items()] + [
            f"{node}.{role}={text}"
            for node, formats in self.nodes.items()
            for role, text in formats.items()
        ]

    def to_toml(self) -> str:
        tables = {"default": self.default} | {
            f"nodes.{_quoted(node)}": formats for node, formats in self.nodes.items()
        }
        return f"format_version = {FORMAT_VERSION}\n" + "".join(
            f"\n[{name}]\n" + "".join(f'{role} = "{text}"\n' for role, text in formats.items())
            for name, formats in tables.items()
            if formats
        )

    def given(self, nodes: Sequence[str], role: str) -> str | None:
        """What the first of `nodes` that has an entry for `role` says."""
        return next((self.nodes[n][role] for n in nodes if role in self.nodes.get(n, ())), None)

    def stored(self) -> list[Spec]:
        """Every format of weights or activations."""
        tables = (self.default, *self.nodes.values())
        return [Spec.parse(t[role]) for t in tables for role in t if role != "accumulator"]


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def format_entries(value: object) -> list[str]:
    """The content of the file, so that a compiled folder or emitted IR does not depend on it."""
    if isinstance(value, list | tuple):
        return NodeFormats.from_entries(value).entries()
    if not isinstance(value, str | os.PathLike):
        raise ValueError("expected the name of a file")
    return NodeFormats.read(Path(value)).entries() if value else []


def node_formats(settings: Mapping[str, Any]) -> NodeFormats:
    """The formats that a target's settings add up to. Every role has a default."""
    stored = settings["format"]
    defaults = NodeFormats(dict(zip(ROLES, (stored, stored, settings["accumulator"]), strict=True)))
    return NodeFormats.from_entries(
        [*defaults.entries(), *weights_entry(settings), *settings["formats"]]
    )


def weights_entry(settings: Mapping[str, Any]) -> list[str]:
    """What the setting `weights` says, as an entry of `NodeFormats`."""
    return [f"weights={x}" for x in [settings.get("weights", AUTO)] if x != AUTO]


narrow_format = one_of(AUTO, *(f"int{bits}" for bits in range(2, 9)))
