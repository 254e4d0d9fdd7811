"""The meaning of the reader's words: types, constants and affine maps."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np
from xdsl.context import Context
from xdsl.ir.affine import AffineBinaryOpExpr, AffineConstantExpr, AffineDimExpr, AffineExpr
from xdsl.parser import Parser
from xdsl.utils.exceptions import ParseError, VerifyException

from accc.dialects.index import Division, Index
from accc.dialects.nn.builder import check_folded_size
from accc.dialects.syntax import require
from accc.frontend.linalg.reader import Angled, Bits, Op, Typed, flattened
from accc.runtime.formats import FLOATS, Array, numpy_type

_FORMATS = {
    "f16": "float16",
    "bf16": "bfloat16",
    "f32": "float32",
    "f64": "float64",
    "i1": "bool",
    "index": "int64",
    **{f"{sign}i{bits}": f"int{bits}" for sign in ("", "s") for bits in (8, 16, 32, 64)},
    **{f"ui{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}
# A resource starts with its alignment, as a 32-bit number.
_ALIGNMENT_DIGITS = 8


@dataclass(frozen=True)
class Type:
    """A scalar has the shape (). A dynamic size is None."""

    shape: tuple[int | None, ...]
    format: str

    def admits(self, shape: tuple[int, ...]) -> bool:
        pairs = zip(self.shape, shape, strict=False)
        return len(shape) == len(self.shape) and all(own in (None, n) for own, n in pairs)


def is_tensor(word: Any) -> bool:
    return isinstance(word, Angled) and word.name == "tensor"


def to_type(word: Any) -> Type:
    body = word.body.partition(",")[0] if is_tensor(word) else word
    match = re.fullmatch(r"((?:[\d?]+x)*)(\w+)", "".join(str(body).split()))
    if not match or match[2] not in _FORMATS:
        spelled = f"{word.name}<{word.body}>" if isinstance(word, Angled) else word
        raise VerifyException(f"the type {spelled} is not supported")
    shape = tuple(None if size == "?" else int(size) for size in match[1].split("x")[:-1])
    require(0 not in shape, "empty tensors are not supported")
    return Type(shape, _FORMATS[match[2]])


def last_type(op: Op) -> Type:
    """The type that an op's text ends with, which is its result's wherever that is written."""
    return to_type(list(flattened(op.words))[-1])


def bare(attribute: Any) -> Any:
    return attribute.value if isinstance(attribute, Typed) else attribute


def integers(attribute: Any, count: int = 1) -> list[int]:
    """From `[1, 2]`, `array<i64: 1, 2>` or `dense<[1, 2]>`. A `dense<1>` is `count` times 1."""
    value = bare(attribute)
    if not isinstance(value, Angled):
        return [int(x) for x in value if isinstance(x, int)]
    numbers = [int(x) for x in re.findall(r"(?<!\w)-?\d+", value.body)]
    return numbers * count if value.name == "dense" and "[" not in value.body else numbers


def enumerator(attribute: Any) -> str:
    """From `#linalg.type_fn<cast_signed>` or `<cast_signed>`."""
    return str(attribute.body if isinstance(attribute, Angled) else attribute).strip()


def _numbers(words: list[Any], format: str) -> Array:
    dtype = numpy_type(format)
    unsigned = f"uint{8 * dtype.itemsize}"

    def number(word: Any) -> Any:
        if word in ("true", "false"):
            return word == "true"
        if isinstance(word, str):
            word = (
                Bits(word, 16) if "0x" in word else float(word) if format in FLOATS else int(word)
            )
        if format in FLOATS:
            return np.array(word, unsigned).view(dtype) if isinstance(word, Bits) else word
        return word % (1 << 8 * dtype.itemsize)  # a signless 255 and -1 are the same byte

    with np.errstate(over="ignore"):
        values = np.array(list(map(number, words)), np.float64 if format in FLOATS else unsigned)
        return values.astype(dtype)


def _from_hex(digits: str, format: str, count: int) -> Array:
    data = np.frombuffer(bytes.fromhex(digits), np.uint8)
    if format != "bool":
        return data.view(numpy_type(format))
    # Before LLVM 23, dense attributes pack eight flags into a byte.
    flags = data if len(data) == count else np.unpackbits(data, bitorder="little")[:count]
    return flags.astype(bool)


def constant(attribute: Any, resources: Mapping[str, str]) -> tuple[Array, tuple[int, ...]]:
    """The elements of a constant, with sizes of 1 if all are equal, and its shape."""
    if attribute in ("true", "false"):
        return np.array(attribute == "true"), ()
    require(isinstance(attribute, Typed), "expected a constant and its type")
    type, value = to_type(attribute.type), attribute.value
    shape = tuple(size or 0 for size in type.shape)
    require(all(shape), "a constant needs a static shape")
    if not isinstance(value, Angled):
        return _numbers([value], type.format).reshape(()), ()
    body = value.body.strip()
    if value.name == "dense_resource":
        require(
            body.strip('"') in resources,
            f"the data of the constant {body} is not in the file; print it without eliding",
        )
        data = _from_hex(resources[body.strip('"')][_ALIGNMENT_DIGITS:], type.format, prod(shape))
    elif value.name != "dense":
        raise VerifyException(f"{value.name} constants are not supported; inline the weights")
    elif body.startswith('"0x'):
        data = _from_hex(body[3:-1], type.format, prod(shape))
    else:
        data = _numbers(re.findall(r"[^\s,\[\]]+", body), type.format)
    if data.size == 1 and value.name == "dense":
        return data.reshape((1,) * len(shape)), shape
    require(data.size == prod(shape), f"{data.size} elements do not fill the shape {list(shape)}")
    check_folded_size(shape, type.format)
    return data.reshape(shape), shape


def loop(number: int) -> str:
    """The variable of a loop, in an `Index`."""
    return str(number)


def affine_map(attribute: Any) -> list[Index]:
    require(isinstance(attribute, Angled), f"{attribute} is not an affine map")
    try:
        parsed = Parser(Context(), attribute.body).parse_affine_map()
    except (ParseError, NotImplementedError) as error:
        raise VerifyException(f"cannot read affine_map<{attribute.body}>") from error

    def convert(expression: AffineExpr) -> Index:
        match expression:
            case AffineConstantExpr():
                return Index.of(expression.value)
            case AffineDimExpr():
                return Index.of(loop(expression.position))
            case AffineBinaryOpExpr():
                left, right = convert(expression.lhs), convert(expression.rhs)
                kind, number = expression.kind.get_token(), right.constant
                if kind == "+":
                    return left + right
                require(not right.terms and (kind == "*" or number > 0), "the map is not affine")
                if kind == "*":
                    return left * number
                if kind == "ceildiv":
                    left, kind = left + (number - 1), "floordiv"
                return Index.of(Division(kind, left, number))
        return Index.of(loop(parsed.num_dims + expression.position))  # type: ignore[attr-defined]

    return list(map(convert, parsed.results))
