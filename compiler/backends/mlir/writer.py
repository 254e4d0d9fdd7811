"""The text of one function: names, indentation, and values that are computed once."""

import re
from collections import ChainMap, Counter
from collections.abc import Iterator
from contextlib import contextmanager

from accc.dialects.index import Division, Index


def quoted(text: str) -> str:
    """A string literal, with every byte but plain ASCII escaped."""
    data = text.encode(errors="replace")
    return '"' + re.sub(rb'[^ -~]|["\\]', lambda x: b"\\%02X" % x[0][0], data).decode() + '"'


class Writer:
    """The variables of an `Index` are the names of values here, which must have hints."""

    def __init__(self) -> None:
        self.lines: list[str] = []
        self._depth = 1
        self._counts: Counter[str] = Counter()
        self._known: ChainMap[str, str] = ChainMap()

    def line(self, text: str) -> None:
        self.lines.append("  " * self._depth + text)

    def name(self, hint: str = "") -> str:
        """`hint` must not end in an underscore and a number."""
        count = self._counts[hint]
        self._counts[hint] += 1
        return f"%{hint}_{count}" if hint and count else f"%{hint or count}"

    def define(self, text: str, hint: str = "") -> str:
        self.line(f"{(name := self.name(hint))} = {text}")
        return name

    def pure(self, text: str, hint: str = "") -> str:
        """As `define`, but a value that is already in scope is used again."""
        if text not in self._known:
            self._known[text] = self.define(text, hint)
        return self._known[text]

    @contextmanager
    def region(self, head: str, tail: str = "}") -> Iterator[None]:
        """Without a `tail`, the next region's head closes this one."""
        self.line(f"{head} {{")
        self._depth, self._known = self._depth + 1, self._known.new_child()
        yield
        self._depth, self._known = self._depth - 1, self._known.parents
        if tail:
            self.line(tail)

    def index(self, *choices: Index | int, hint: str = "") -> str:
        """The value of an index, or the least of several."""
        indices = list(map(Index.of, choices))
        variables = sorted(frozenset().union(*(index.variables for index in indices)))
        if not variables:
            least = min(index.constant for index in indices)
            return self.pure(f"arith.constant {least} : index", f"c{least}")
        if len(indices) == 1 and indices[0].variable:
            return indices[0].variable

        def division(atom: Division) -> str:
            return f"(({atom.operand.spell(division)}) {atom.kind} {atom.divisor})"

        results = ", ".join(index.spell(division) for index in indices)
        signature = f"({', '.join(variables)}) -> ({results})".replace("%", "")
        op = "affine.apply" if len(indices) == 1 else "affine.min"
        return self.pure(f"{op} affine_map<{signature}>({', '.join(variables)})", hint)
