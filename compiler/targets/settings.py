"""The base of every back end's typed settings, and how their values are read from text."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from fractions import Fraction
from typing import Any, ClassVar, Self

from accc.runtime.errors import suggestion

_UNITS = {"": 1, "k": 1 << 10, "m": 1 << 20, "g": 1 << 30}

# Key -> a function that checks a value and gives it in its normal form, or raises ValueError.
Parsers = Mapping[str, Callable[..., Any]]


def setting(parse: Callable[[Any], Any]) -> Any:
    """A field of `Settings`."""
    return field(metadata={"parse": parse})


def table_setting(merge: Callable[[Any, Any], Any]) -> Any:
    """A field that is a table, and starts empty. `merge` takes new entries and the table so far, so
    that a dotted key such as `levels.local.size` changes one entry."""
    return field(default_factory=dict, metadata={"parse": merge, "table": True})


@dataclass(frozen=True)
class Settings:
    """The keys of a target file, as fields. The built-in target `DEFAULTS` has their defaults."""

    BACKEND: ClassVar[str]
    DEFAULTS: ClassVar[str]

    @classmethod
    def defaults(cls, given: Mapping[str, Any], read: Callable[[str], Mapping[str, Any]]) -> Self:
        """The settings before a file that has `given` applies. `read` gives a built-in's file."""
        file = read(cls.DEFAULTS)
        plain = (x for x in fields(cls) if "table" not in x.metadata)
        return cls(**{x.name: x.metadata["parse"](file[x.name]) for x in plain})

    def table(self, key: str) -> Mapping[str, Any] | None:
        """The value of a key that is a table."""
        tables = {x.name for x in fields(self) if "table" in x.metadata}
        return getattr(self, key) if key in tables else None

    def parsers(self) -> Parsers:
        return {x.name: x.metadata["parse"] for x in fields(self)}

    def as_dict(self) -> dict[str, Any]:
        return dict(vars(self))

    def replaced(self, values: Mapping[str, Any]) -> Self:
        return replace(self, **values)

    def resolved(self) -> Self:
        """With what this machine has in the place of any `auto`."""
        return self


def parse_size(value: object) -> int:
    """Bytes from 524288, 512k, 512KiB or 0.5 MB. Every prefix is a power of 1024."""
    match = re.fullmatch(
        r"([0-9]{1,15}(?:\.[0-9]{1,15})?)\s*(?:([kmg])i?)?b?", str(value).strip().lower()
    )
    size = Fraction(match[1]) * _UNITS[match[2] or ""] if match else Fraction(0)
    if not 0 < size <= 1 << 40 or size.denominator != 1:
        raise ValueError("expected a whole number of bytes up to 1024GiB, such as 524288 or 512KiB")
    return int(size)


def count(least: int) -> Callable[[object], int]:
    def parse(value: object) -> int:
        if not re.fullmatch("[0-9]{1,9}", text := str(value).strip()) or int(text) < least:
            raise ValueError(f"expected a whole number, {least} or more")
        return int(text)

    return parse


def figure(unit: str, least: float) -> Callable[[object], float]:
    def parse(value: object) -> float:
        text = str(value).strip().lower().removesuffix(unit.lower()).strip()
        if (
            not re.fullmatch(r"[0-9]*\.?[0-9]+(e[+-]?[0-9]+)?", text)
            or not least <= float(text) <= 1e6
        ):
            raise ValueError(f"expected a number of {unit}, from {least:g} to 1000000")
        return float(text)

    return parse


def or_auto(parse: Callable[[object], Any]) -> Callable[[object], Any]:
    def either(value: object) -> Any:
        try:
            return "auto" if str(value).strip().lower() == "auto" else parse(value)
        except ValueError as error:
            raise ValueError(f"{error}; or auto") from None

    return either


def words_of(choices: Sequence[str], what: str) -> Callable[[object], list[str]]:
    """A list, or words between commas."""

    def parse(value: object) -> list[str]:
        items = value if isinstance(value, list | tuple) else str(value).split(",")
        words = [word for item in items if (word := str(item).strip().lower())]
        for word in words:
            if word not in choices:
                raise ValueError(f"{word!r} is not {what}; {suggestion(word, choices)}")
        return words

    return parse


def one_of(*choices: str) -> Callable[[object], str]:
    def parse(value: object) -> str:
        if (word := str(value).strip().lower()) not in choices:
            raise ValueError(f"expected one of {', '.join(choices)}")
        return word

    return parse


def flag(value: object) -> bool:
    return one_of("true", "false")(value) == "true"
