"""Indented source text with unique names."""

import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager


class Writer:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self._depth = 1
        self._used: Counter[str] = Counter()

    def name(self, hint: str | None) -> str:
        """A new identifier. Its number keeps it clear of keywords and of the prelude's names."""
        stem = re.sub("[^a-z0-9]+", "_", (hint or "t").lower()).strip("_0123456789") or "t"
        self._used[stem] += 1
        return f"{stem}_{self._used[stem]}"

    def line(self, text: str) -> None:
        self.lines.append("  " * self._depth + text)

    @contextmanager
    def block(self, head: str, tail: str = "") -> Iterator[None]:
        self.line(f"{head} {{".lstrip())
        self._depth += 1
        yield
        self._depth -= 1
        self.line("}" + tail)
