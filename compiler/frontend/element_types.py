"""ONNX's element types as number formats. A type of under 16 bits may be held in a wider one."""

from dataclasses import dataclass

import ml_dtypes
import onnx

from accc.dialects.nn.expression import Scalar, select
from accc.dialects.nn.small_floats import rounded_to
from accc.runtime.errors import Error
from accc.runtime.formats import FLOAT8, FLOATS, FORMATS, identity

# The format that holds every value of each narrow type exactly.
_CARRIERS = {
    **dict.fromkeys(("int4", "int2"), "int8"),
    **dict.fromkeys(("uint4", "uint2"), "uint8"),
    **dict.fromkeys(("float8_e4m3fnuz", "float4_e2m1fn"), "float16"),
    **dict.fromkeys(("float8_e5m2", "float8_e5m2fnuz"), "float16"),
    "float8_e8m0fnu": "float32",
}
# The types that every program takes and gives as themselves.
PLAIN_TYPES = tuple(name for name in FORMATS if name != FLOAT8)
# Beyond this, halfway from 448 to what would come next, float8 overflows.
_FLOAT8_REACH = 464


@dataclass(frozen=True)
class ElementType:
    """`name` is NumPy's, or that of ml_dtypes."""

    name: str

    @staticmethod
    def of(data_type: int) -> "ElementType":
        try:
            name = str(onnx.helper.tensor_dtype_to_np_dtype(data_type).name)
        except KeyError:
            raise Error(
                f"{data_type} is not an ONNX element type; export the model again"
            ) from None
        if name not in FORMATS and name not in _CARRIERS:
            raise Error(
                f"the element type {onnx.TensorProto.DataType.Name(data_type)} is not supported; "
                "use numbers or booleans"
            )
        return ElementType(name)

    @property
    def is_narrow(self) -> bool:
        return self.name in _CARRIERS

    @property
    def format(self) -> str:
        return _CARRIERS.get(self.name, self.name)

    @property
    def limits(self) -> tuple[int, int]:
        """The least and the greatest value of an integer type."""
        if self.is_narrow:
            info = ml_dtypes.iinfo(self.name)  # type: ignore[no-untyped-call]
            return int(info.min), int(info.max)
        return int(identity("max", self.name)), int(identity("min", self.name))

    def convert(self, x: Scalar, saturate: bool) -> Scalar:
        """As Cast: integers wrap around, and floats round to the nearest even."""
        if self.name == FLOAT8:
            x = x.to("float32")
            x = x if saturate else select(abs(x) > _FLOAT8_REACH, float("nan"), x)
        if not self.is_narrow:
            return x.to(self.format)
        if "int" in self.name:
            low, high = self.limits
            if x.format in FLOATS:  # ONNX leaves open what is out of range, and its tests expect 0
                return select((x > low - 1) & (x < high + 1), x, 0).to(self.format)
            return (((x.to("int32") - low) & (high - low)) + low).to(self.format)
        if self.name == "float8_e8m0fnu":
            raise Error("converting to FLOAT8E8M0 is not supported; store the scales converted")
        return rounded_to(self.name, x.to("float32"), saturate).to(self.format)
