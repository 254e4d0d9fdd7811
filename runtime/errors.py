"""Errors that are meant for users, and the quoting of users' text in them."""

import difflib
from collections.abc import Iterable


class Error(Exception):
    """Bad input or usage. The message names the cause and a remedy."""

    exit_code = 2


class UnavailableError(Error):
    """A device or an optional package is missing."""

    exit_code = 3


class SimulationError(Error):
    """A program broke a rule of the accelerator that ran it."""

    exit_code = 1


def printable(text: str) -> str:
    """Escape whatever could steer a terminal or end a line."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def suggestion(word: str, known: Iterable[str]) -> str:
    """The end of a message about an unknown `word`: the nearest known one, or all of them."""
    names = sorted(known)
    if close := difflib.get_close_matches(word, names, n=1):
        return f"did you mean {close[0]!r}?"
    return "choose from " + ", ".join(map(repr, names[:20])) + (", ..." if names[20:] else "")
