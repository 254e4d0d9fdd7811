"""Attributes and type helpers that the three dialects share."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from math import prod
from typing import Generic, TypeVar

from xdsl.dialects import builtin
from xdsl.dialects.builtin import IntegerType, Signedness, TensorType
from xdsl.ir import Attribute, Data, SSAValue
from xdsl.irdl import irdl_attr_definition
from xdsl.parser import AttrParser
from xdsl.printer import Printer
from xdsl.utils.exceptions import VerifyException

from accc.runtime.formats import FLOAT8, width

T = TypeVar("T")

_ELEMENT_TYPES: dict[str, Attribute] = {
    "float16": builtin.f16,
    "bfloat16": builtin.bf16,
    "float32": builtin.f32,
    "float64": builtin.f64,
    FLOAT8: builtin.f8E4M3FN,
    "bool": builtin.i1,
    **{f"int{bits}": IntegerType(bits) for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": IntegerType(bits, Signedness.UNSIGNED) for bits in (8, 16, 32, 64)},
}
_FORMATS = {element: name for name, element in _ELEMENT_TYPES.items()}


def element_type(format: str) -> Attribute:
    return _ELEMENT_TYPES[format]


def tensor_type(shape: Sequence[int], format: str) -> TensorType[Attribute]:
    return TensorType(element_type(format), shape)


def format_of(thing: SSAValue | Attribute) -> str:
    """The number format of a scalar, a tensor or a tile, or of its type."""
    type = thing.type if isinstance(thing, SSAValue) else thing
    element = getattr(type, "element_type", type)
    if element not in _FORMATS:
        raise VerifyException(f"{element} is not a supported number format")
    return _FORMATS[element]


def shape_of(value: SSAValue) -> tuple[int, ...]:
    if not isinstance(value.type, TensorType):
        raise VerifyException(f"expected a tensor, got {value.type}")
    shape = value.type.get_shape()
    if any(size < 1 for size in shape):
        raise VerifyException(f"expected a static, non-empty shape, got {value.type}")
    return shape


def bytes_of(value: SSAValue) -> int:
    return prod(shape_of(value)) * width(format_of(value))


class Compact(Data[T], ABC, Generic[T]):
    """An attribute whose content stands bare in the custom syntax of ops."""

    @classmethod
    @abstractmethod
    def parse_bare(cls, parser: AttrParser) -> T: ...

    @abstractmethod
    def bare(self) -> str: ...

    @classmethod
    def parse_parameter(cls, parser: AttrParser) -> T:
        with parser.in_angle_brackets():
            return cls.parse_bare(parser)

    def print_parameter(self, printer: Printer) -> None:
        printer.print_string(f"<{self.bare()}>")


@irdl_attr_definition
class IntAttr(Compact[int]):
    name = "nn.int"

    @classmethod
    def parse_bare(cls, parser: AttrParser) -> int:
        return parser.parse_integer(allow_boolean=False)

    def bare(self) -> str:
        return str(self.data)


@irdl_attr_definition
class IntsAttr(Compact[tuple[int, ...]]):
    name = "nn.ints"

    @classmethod
    def parse_bare(cls, parser: AttrParser) -> tuple[int, ...]:
        square = parser.Delimiter.SQUARE
        return tuple(parser.parse_comma_separated_list(square, lambda: IntAttr.parse_bare(parser)))

    def bare(self) -> str:
        return str(list(self.data))


@irdl_attr_definition
class WordAttr(Compact[str]):
    name = "nn.word"

    @classmethod
    def parse_bare(cls, parser: AttrParser) -> str:
        return parser.parse_identifier()

    def bare(self) -> str:
        return self.data


@irdl_attr_definition
class WordsAttr(Compact[tuple[str, ...]]):
    name = "nn.words"

    @classmethod
    def parse_bare(cls, parser: AttrParser) -> tuple[str, ...]:
        square = parser.Delimiter.SQUARE
        return tuple(parser.parse_comma_separated_list(square, parser.parse_identifier))

    def bare(self) -> str:
        return f"[{', '.join(self.data)}]"


@irdl_attr_definition
class NumberAttr(Compact[str]):
    """A number as `str` writes it, which tells -0.0 from 0.0 and lets nan equal itself."""

    name = "nn.number"

    @classmethod
    def parse_bare(cls, parser: AttrParser) -> str:
        sign = "-" if parser.parse_optional_punctuation("-") else ""
        return sign + (
            parser.parse_optional_keyword_in({"inf", "nan"}) or str(parser.parse_number())
        )

    def bare(self) -> str:
        # MLIR reads an exponent only after a point.
        return self.data if "." in self.data else self.data.replace("e", ".0e")
