"""The ops of the `accel` dialect that hand whole operations to an accelerator's driver."""

from collections.abc import Sequence
from math import prod
from typing import Any, ClassVar

from xdsl import irdl
from xdsl.dialects.builtin import ArrayAttr, DictionaryAttr, StringAttr, TensorType, UnitAttr

from accc.dialects import nn, program
from accc.dialects.attributes import IntAttr, IntsAttr, WordAttr, format_of
from accc.dialects.nn.ops import Shape, window_positions
from accc.dialects.syntax import require
from accc.runtime.errors import Error, suggestion
from accc.runtime.formats import FLOATS
from accc.runtime.host import HostOp
from accc.runtime.numbers.spec import Spec
from accc.runtime.offload.operations import OPERATIONS, OffloadOp, holder


class _OffloadOp(nn.TensorOp):
    @property
    def kind(self) -> str:
        return self.name.removeprefix("accel.")

    def to_host(self) -> HostOp:
        return OffloadOp(**vars(super().to_host()))


def _holder(number: str) -> str:
    try:
        Spec.parse(number).format()
    except Error as error:
        require(False, str(error))
    return holder(number)


def dimensions(operation: str, shapes: Sequence[Shape]) -> dict[str, int]:
    """The size of each dimension of an operation's operands."""
    names = [operand.split() for operand in OPERATIONS[operation].operands]
    require(
        list(map(len, shapes)) == list(map(len, names)),
        f"{operation} takes " + ", ".join(f"[{', '.join(dims)}]" for dims in names),
    )
    sizes: dict[str, int] = {}
    for dims, shape in zip(names, shapes, strict=True):
        for dim, size in zip(dims, shape, strict=True):
            known = sizes.setdefault(dim, size)
            require(known == size, f"the {dim} of {operation} are both {known} and {size}")
    return sizes


def result_shape(operation: str, shapes: Sequence[Shape], options: dict[str, Any]) -> Shape:
    require(operation in OPERATIONS, f"no such operation; {suggestion(operation, OPERATIONS)}")
    expected = OPERATIONS[operation].options
    require(set(options) == set(expected), f"{operation} has the options {list(expected)}")
    sizes = dimensions(operation, shapes)
    if operation == "conv2d":
        geometry = options["strides"], (1, 1), options["pads"]
        return (
            shapes[0][0],
            shapes[1][0],
            *window_positions(shapes[0][2:], shapes[1][2:], *geometry),
        )
    if operation == "lstm":
        require(sizes["gates"] == 4, "an lstm has four gates")
        sizes["states"] = sizes["steps"] + 1
    if operation == "pool_rows":
        rounds = options["rounds"]
        require(options["function"] in ("max", "mean"), "rows are pooled by max or mean")
        require(0 < rounds < 32 and sizes["rows"] % 2**rounds == 0, "the rows must pair up")
        sizes["groups"] = sizes["rows"] >> rounds
    return tuple(sizes[dim] for dim in OPERATIONS[operation].result.split())


@irdl.irdl_op_definition
class CallOp(_OffloadOp):
    """One operation `on` an accelerator. It means the exact result, until it has `numbers`: the
    formats of its operands and of its result, whose tensors then hold codes.

    `tiles` lists its loops, outermost first, as `dimension:step`. Between them, `@0`, `@1` and so
    on say where each operand's buffer is filled, and the last where the sums live. With `hoisted`,
    the bias is loaded once. Its buffers take `space` bytes from `workspace` on. `addresses` has -1
    for each operand or result that does not stay on chip, and those in `crossing` also cross the
    bus.
    """

    name = "accel.call"
    inputs = irdl.var_operand_def(TensorType)
    operation = irdl.prop_def(WordAttr)
    options = irdl.prop_def(DictionaryAttr)
    accelerator = irdl.opt_prop_def(StringAttr)
    numbers = irdl.opt_prop_def(ArrayAttr)
    tiles = irdl.opt_prop_def(StringAttr)
    hoisted = irdl.opt_prop_def(UnitAttr)
    workspace = irdl.opt_prop_def(IntAttr)
    space = irdl.opt_prop_def(IntAttr)
    addresses = irdl.opt_prop_def(IntsAttr)
    crossing = irdl.opt_prop_def(IntsAttr)
    SYNTAX: ClassVar[str] = (
        "$operation | $inputs | on $accelerator | options $options | numbers $numbers"
        "| tiles $tiles | hoisted $hoisted | workspace $workspace | space $space"
        "| addresses $addresses | crossing $crossing"
    )

    @classmethod
    def infer(cls, shapes: Sequence[Shape], attributes: dict[str, Any], declared: Shape) -> Shape:
        options = {key: value for key, value in attributes.items() if key != "operation"}
        return result_shape(attributes["operation"], shapes, options)

    @property
    def plain_options(self) -> dict[str, Any]:
        options = program.from_attribute(self.options).items()
        return {key: tuple(value) if isinstance(value, list) else value for key, value in options}

    @property
    def plain_attributes(self) -> dict[str, Any]:
        return {**self.plain_options, "operation": self.operation.data}

    @property
    def plain_numbers(self) -> tuple[str, ...]:
        return tuple(program.from_attribute(self.numbers) or ())

    @property
    def macs(self) -> int:
        """Those of the model's op, which leave out any padding."""
        return int(program.from_attribute(self.attributes.get(program.MACS)) or 0)

    def to_host(self) -> HostOp:
        if self.numbers is not None:
            raise Error("a call on codes runs only in its accelerator's simulator")
        return super().to_host()

    def verify_formats(self) -> None:
        formats = [format_of(x) for x in (*self.inputs, self.result)]
        require((self.workspace is None) == (self.space is None), "a workspace has a space")
        require(
            self.addresses is None or len(self.addresses.data) == len(formats),
            "it needs an address, or -1, for each operand and the result",
        )
        if self.numbers is None:
            require(set(formats) <= set(FLOATS), "a call without `numbers` works on floats")
        else:
            holders = [_holder(str(number)) for number in self.plain_numbers]
            require(formats == holders, f"these numbers are held in {', '.join(holders)}")


@irdl.irdl_op_definition
class WindowsOp(_OffloadOp):
    """im2col: from [n, c, *space] to one row [*window, c] for each image and position.

    The padding is `zero`, or repeats the `edge`.
    """

    name = "accel.windows"
    input = irdl.operand_def(TensorType)
    window = irdl.prop_def(IntsAttr)
    strides = irdl.prop_def(IntsAttr)
    dilations = irdl.prop_def(IntsAttr)
    pads = irdl.prop_def(IntsAttr)
    border = irdl.prop_def(WordAttr)
    SYNTAX: ClassVar[str] = (
        "$input | window $window | strides $strides | dilations $dilations | pads $pads"
        "| border $border"
    )

    @classmethod
    def infer(cls, shapes: Sequence[Shape], attributes: dict[str, Any], declared: Shape) -> Shape:
        require(attributes["border"] in ("zero", "edge"), "a border is zero or edge")
        geometry = (attributes[key] for key in ("window", "strides", "dilations", "pads"))
        positions = window_positions(shapes[0][2:], *geometry)
        return shapes[0][0] * prod(positions), prod(attributes["window"]) * shapes[0][1]


class _ConversionOp(_OffloadOp):
    input = irdl.operand_def(TensorType)
    number = irdl.prop_def(StringAttr)

    @classmethod
    def infer(cls, shapes: Sequence[Shape], attributes: dict[str, Any], declared: Shape) -> Shape:
        return shapes[0]

    @property
    def plain_attributes(self) -> dict[str, Any]:
        return {"number": self.number.data}

    def _verify_pair(self, floats: str, codes: str) -> None:
        expected = _holder(self.number.data)
        require(
            floats in FLOATS and codes == expected,
            f"{self.name} converts between floats and {expected}",
        )


@irdl.irdl_op_definition
class EncodeOp(_ConversionOp):
    """The codes of floats in a number format, as the host rounds them."""

    name = "accel.encode"
    SYNTAX: ClassVar[str] = "$input | to $number"

    def verify_formats(self) -> None:
        self._verify_pair(format_of(self.input), format_of(self.result))


@irdl.irdl_op_definition
class DecodeOp(_ConversionOp):
    """The floats that codes of a number format mean."""

    name = "accel.decode"
    SYNTAX: ClassVar[str] = "$input | from $number"

    def verify_formats(self) -> None:
        self._verify_pair(format_of(self.result), format_of(self.input))


OPS = CallOp, WindowsOp, EncodeOp, DecodeOp
