"""The types and attributes of `looptree`."""

from dataclasses import dataclass, replace

from xdsl.ir import Attribute, ParametrizedAttribute, TypeAttribute
from xdsl.irdl import irdl_attr_definition
from xdsl.parser import AttrParser

from accc.dialects.attributes import Compact, IntsAttr, NumberAttr
from accc.dialects.index import Division, Index
from accc.runtime.records import Records


@irdl_attr_definition
class TileType(ParametrizedAttribute, TypeAttribute):
    """Elements that are addressed by the dimensions of a nest."""

    name = "looptree.tile"
    element_type: Attribute


@irdl_attr_definition
class ChannelType(ParametrizedAttribute, TypeAttribute):
    """A first-in, first-out queue of tiles."""

    name = "looptree.fifo"
    element_type: Attribute


@irdl_attr_definition
class DimsAttr(Compact[tuple[tuple[str, int], ...]]):
    """A number for each of some dimensions: `[k = 64, p = 56]`."""

    name = "looptree.dims"

    @classmethod
    def parse_bare(cls, parser: AttrParser) -> tuple[tuple[str, int], ...]:
        def entry() -> tuple[str, int]:
            name = parser.parse_identifier()
            parser.parse_punctuation("=")
            return name, parser.parse_integer(allow_boolean=False)

        return tuple(parser.parse_comma_separated_list(parser.Delimiter.SQUARE, entry))

    def bare(self) -> str:
        return f"[{', '.join(f'{name} = {number}' for name, number in self.data)}]"


def _parse_sum(parser: AttrParser) -> Index:
    total = _parse_product(parser)
    while sign := parser.parse_optional_punctuation("+") or parser.parse_optional_punctuation("-"):
        total += _parse_product(parser) * (1 if sign == "+" else -1)
    return total


def _parse_product(parser: AttrParser) -> Index:
    if parser.parse_optional_punctuation("("):
        value = _parse_sum(parser)
        parser.parse_punctuation(")")
    elif (number := parser.parse_optional_integer(allow_boolean=False)) is not None:
        value = Index.of(number)
    else:
        value = Index.of(parser.parse_identifier())
    while True:
        if parser.parse_optional_punctuation("*"):
            value *= parser.parse_integer(allow_boolean=False)
        elif kind := parser.parse_optional_keyword_in({"floordiv", "mod"}):
            divisor = parser.parse_integer(allow_boolean=False)
            if divisor < 1:
                parser.raise_error("a divisor must be positive")
            value = Index.of(Division(kind, value, divisor))
        else:
            return value


@irdl_attr_definition
class AccessAttr(Compact[tuple[Index, ...]]):
    """The element of a tensor at each point of a nest: `[c, p * 2 + r - 1]`."""

    name = "looptree.access"

    @classmethod
    def parse_bare(cls, parser: AttrParser) -> tuple[Index, ...]:
        square = parser.Delimiter.SQUARE
        return tuple(parser.parse_comma_separated_list(square, lambda: _parse_sum(parser)))

    def bare(self) -> str:
        return f"[{', '.join(map(str, self.data))}]"


@dataclass(frozen=True)
class ParetoSet:
    """With the `resident` tensors on chip, `space` bytes of buffers cost `traffic` bytes, and, if
    those are modelled, `cycles` and `energy` in pJ.

    Tensors are numbered as `NestOp.tensors` lists them. The result takes the place of the tensor
    that it `overwrites`. `fuses` names a source whose nest runs band by band with this one, then a
    source of those two, and so on; tensors are then numbered as `accel.chain_tensors` lists them.
    """

    resident: tuple[int, ...]
    space: tuple[int, ...]
    traffic: tuple[int, ...]
    overwrites: int | None = None
    fuses: tuple[int, ...] = ()
    cycles: tuple[int, ...] = ()
    energy: tuple[int, ...] = ()


@irdl_attr_definition
class ParetoSetsAttr(Compact[tuple[ParetoSet, ...]]):
    """Shoehorn's Pareto fronts for a nest, one for each choice of resident tensors."""

    name = "looptree.menu"

    @classmethod
    def parse_bare(cls, parser: AttrParser) -> tuple[ParetoSet, ...]:
        def column(keyword: str) -> tuple[int, ...]:
            parser.parse_keyword(keyword)
            return IntsAttr.parse_bare(parser)

        def candidate() -> ParetoSet:
            result = ParetoSet(column("resident"), column("space"), column("traffic"))
            if len(result.space) != len(result.traffic):
                parser.raise_error("a Pareto set needs a traffic for each space")
            if parser.parse_optional_keyword("cycles"):
                result = replace(
                    result, cycles=IntsAttr.parse_bare(parser), energy=column("energy")
                )
                if not len(result.space) == len(result.cycles) == len(result.energy):
                    parser.raise_error("a Pareto set needs cycles and energy for each space")
            if parser.parse_optional_keyword("overwrites"):
                result = replace(result, overwrites=parser.parse_integer(allow_boolean=False))
            if parser.parse_optional_keyword("fuses"):
                result = replace(result, fuses=IntsAttr.parse_bare(parser))
            return result

        return tuple(parser.parse_comma_separated_list(parser.Delimiter.SQUARE, candidate))

    def bare(self) -> str:
        candidates = (
            f"resident {list(o.resident)} space {list(o.space)} traffic {list(o.traffic)}"
            + (f" cycles {list(o.cycles)} energy {list(o.energy)}" if o.cycles else "")
            + ("" if o.overwrites is None else f" overwrites {o.overwrites}")
            + (f" fuses {list(o.fuses)}" if o.fuses else "")
            for o in self.data
        )
        return f"[{', '.join(candidates)}]"


@irdl_attr_definition
class RecordsAttr(Compact[Records]):
    """`32 x 4 to float16 scale float16 zero uint8`, then `from -8.0` or `table [...]`."""

    name = "looptree.records"

    @classmethod
    def parse_bare(cls, parser: AttrParser) -> Records:
        def number() -> float:
            return float(NumberAttr.parse_bare(parser))

        count = parser.parse_integer(allow_boolean=False)
        parser.parse_keyword("x")
        bits = parser.parse_integer(allow_boolean=False)
        parser.parse_keyword("to")
        format = parser.parse_identifier()
        scale, zero = (
            parser.parse_identifier() if parser.parse_optional_keyword(word) else ""
            for word in ("scale", "zero")
        )
        if parser.parse_optional_keyword("from"):
            return Records(count, bits, format, scale, zero, number())
        parser.parse_keyword("table")
        table = parser.parse_comma_separated_list(parser.Delimiter.SQUARE, number)
        return Records(count, bits, format, scale, zero, table=tuple(table))

    def bare(self) -> str:
        x = self.data
        first, *table = (NumberAttr(str(value)).bare() for value in (x.first, *x.table))
        words = [f"{x.count} x {x.bits} to {x.format}", x.scale and f"scale {x.scale}"]
        words += [
            x.zero and f"zero {x.zero}",
            f"table [{', '.join(table)}]" if table else f"from {first}",
        ]
        return " ".join(filter(None, words))
