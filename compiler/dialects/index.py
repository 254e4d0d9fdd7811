"""Quasi-affine index expressions over named variables, kept in a simplified form."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from math import gcd, prod
from typing import Any, TypeAlias

# The extent of each variable: it ranges from 0 up to, but not including, this.
Extents: TypeAlias = Mapping[str, int]


@dataclass(frozen=True)
class Division:
    """`operand floordiv divisor`, or `operand mod divisor`."""

    kind: str
    operand: Index
    divisor: int


Atom: TypeAlias = str | Division


@dataclass(frozen=True)
class Index:
    """A constant plus a sum of atoms with coefficients."""

    terms: tuple[tuple[Atom, int], ...] = ()
    constant: int = 0

    @staticmethod
    def of(value: Index | Atom | int) -> Index:
        if isinstance(value, Index):
            return value
        return Index((), value) if isinstance(value, int) else Index(((value, 1),))

    @staticmethod
    def sum(terms: Iterable[tuple[Atom, int]], constant: int = 0) -> Index:
        total: dict[Atom, int] = {}
        for atom, coefficient in terms:
            total[atom] = total.get(atom, 0) + coefficient
        kept = (term for term in total.items() if term[1])
        return Index(tuple(sorted(kept, key=lambda t: (-t[1], str(t[0])))), constant)

    def __add__(self, other: Index | str | int) -> Index:
        other = Index.of(other)
        return Index.sum(self.terms + other.terms, self.constant + other.constant)

    def __sub__(self, other: Index | str | int) -> Index:
        return self + Index.of(other) * -1

    def __mul__(self, factor: int) -> Index:
        return Index.sum(((atom, c * factor) for atom, c in self.terms), self.constant * factor)

    @property
    def variables(self) -> frozenset[str]:
        return frozenset().union(
            *({atom} if isinstance(atom, str) else atom.operand.variables for atom, _ in self.terms)
        )

    @property
    def variable(self) -> str | None:
        """The variable's name, if the expression is nothing but a variable."""
        match self:
            case Index(((str(name), 1),), 0):
                return name
        return None

    @property
    def is_linear(self) -> bool:
        return all(isinstance(atom, str) for atom, _ in self.terms)

    @property
    def divisor(self) -> int:
        """A number that divides every value; 0 if the expression is 0."""
        return gcd(self.constant, *(coefficient for _, coefficient in self.terms))

    def coefficient(self, atom: Atom) -> int:
        return dict(self.terms).get(atom, 0)

    def range(self, extents: Extents) -> tuple[int, int]:
        """Bounds on the value, both included."""
        low = high = self.constant
        for atom, coefficient in self.terms:
            if isinstance(atom, str):
                ends = [0, extents[atom] - 1]
            elif atom.kind == "mod":
                ends = [0, atom.divisor - 1]
            else:
                ends = [end // atom.divisor for end in atom.operand.range(extents)]
            low += min(end * coefficient for end in ends)
            high += max(end * coefficient for end in ends)
        return low, high

    def _split(self, divisor: int) -> tuple[Index, Index]:
        """(q, r) with self = divisor * q + r, where q takes the terms that divide."""
        whole = [(atom, c // divisor) for atom, c in self.terms if c % divisor == 0]
        rest = [(atom, c) for atom, c in self.terms if c % divisor]
        return Index.sum(whole, self.constant // divisor), Index.sum(rest, self.constant % divisor)

    def divmod(self, divisor: int, extents: Extents) -> tuple[Index, Index]:
        quotient, rest = self._split(divisor)
        low, high = rest.range(extents)
        if low // divisor == high // divisor:
            return quotient + low // divisor, rest - low // divisor * divisor
        # Low-order terms that stay below a common factor never carry into the quotient.
        for factor in sorted({gcd(c, divisor) for _, c in rest.terms} - {1}, reverse=True):
            upper, lower = rest._split(factor)
            low, high = lower.range(extents)
            if low >= 0 and high < factor:
                inner, remainder = upper.divmod(divisor // factor, extents)
                return quotient + inner, remainder * factor + lower
        floor, modulus = Division("floordiv", rest, divisor), Division("mod", rest, divisor)
        match rest:
            case Index(((Division("floordiv", operand, first), 1),), 0):
                floor = Division("floordiv", operand, first * divisor)
            case Index(((Division("mod", operand, first), 1),), 0) if first % divisor == 0:
                modulus = Division("mod", operand, divisor)
        return quotient + Index.of(floor), Index.of(modulus)

    def substitute(self, values: Mapping[str, Index], extents: Extents) -> Index:
        """Replace variables, and simplify knowing the `extents` of those that remain."""
        total = Index.of(self.constant)
        for atom, coefficient in self.terms:
            if isinstance(atom, str):
                value = values.get(atom, Index.of(atom))
            else:
                parts = atom.operand.substitute(values, extents).divmod(atom.divisor, extents)
                value = parts[atom.kind == "mod"]
            total += value * coefficient
        return total.recombined(extents)

    def recombined(self, extents: Extents) -> Index:
        """Rewrite `c * (x floordiv c) + x mod c` as `x`."""
        for atom, coefficient in self.terms:
            if isinstance(atom, Division) and atom.kind == "mod":
                quotient, _ = atom.operand.divmod(atom.divisor, extents)
                pair = (quotient * atom.divisor + Index.of(atom)) * coefficient
                if quotient.terms and all(self.coefficient(a) == c for a, c in pair.terms):
                    return (self - pair + atom.operand * coefficient).recombined(extents)
        return self

    def evaluate(self, values: Mapping[str, Any]) -> Any:
        """The value at integers, or at arrays of them."""
        total: Any = self.constant
        for atom, coefficient in self.terms:
            if isinstance(atom, str):
                value = values[atom]
            else:
                value = divmod(atom.operand.evaluate(values), atom.divisor)[atom.kind == "mod"]
            total = total + value * coefficient
        return total

    def spell(self, division: Callable[[Division], str]) -> str:
        """Infix text. `division` spells one, at the precedence of a product."""
        text = ""
        for atom, coefficient in self.terms:
            term = atom if isinstance(atom, str) else division(atom)
            if abs(coefficient) != 1:
                term += f" * {abs(coefficient)}"
            if not text and coefficient < 0:
                text = str(self.constant)
            text += (" - " if coefficient < 0 else " + ") + term if text else term
        if not self.terms:
            return str(self.constant)
        if self.constant and self.terms[0][1] > 0:
            text += f" {'-' if self.constant < 0 else '+'} {abs(self.constant)}"
        return text

    def __str__(self) -> str:
        def division(atom: Division) -> str:
            operand = atom.operand.variable or f"({atom.operand})"
            return f"{operand} {atom.kind} {atom.divisor}"

        return self.spell(division)


def row_major_strides(shape: Sequence[int]) -> list[int]:
    return [prod(shape[axis + 1 :]) for axis in range(len(shape))]


def flatten(access: Sequence[Index], shape: Sequence[int], extents: Extents) -> Index:
    """The row-major position of an element."""
    pairs = zip(access, row_major_strides(shape), strict=True)
    return sum((index * stride for index, stride in pairs), Index()).recombined(extents)


def unflatten(position: Index, shape: Sequence[int], extents: Extents) -> list[Index]:
    """The element at a row-major position. The first index is not wrapped."""
    indices = []
    for size in reversed(shape[1:]):
        position, index = position.divmod(size, extents)
        indices.append(index)
    return [position, *reversed(indices)] if shape else []
