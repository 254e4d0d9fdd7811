"""The random ops as ONNX functions, which hash each element's position with a seed.

The importer and the reference both use them, so a model with noise can still be checked.
"""

import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from accc.runtime.errors import Error

KINDS = ("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike", "Bernoulli")
# x^5 permutes the residues of this prime, and three keyed rounds of it mix them well.
_PRIME, _ROUNDS = 2**31 - 1, 3


class _Function:
    def __init__(self) -> None:
        self.nodes: list[onnx.NodeProto] = []

    def __call__(self, kind: str, *inputs: Any, **attributes: Any) -> str:
        """Inputs that are not names become constants."""
        names = [x if isinstance(x, str) else self.constant(x) for x in inputs]
        self.nodes.append(helper.make_node(kind, names, [f"t{len(self.nodes)}"], **attributes))
        return str(self.nodes[-1].output[0])

    def constant(self, value: Any) -> str:
        return self("Constant", value=numpy_helper.from_array(np.asarray(value)))

    def uniform(self, counters: str, keys: list[int]) -> str:
        """Within (0, 1), in float32."""
        for key in keys:
            power = x = self("Mod", self("Add", counters, np.int64(key)), np.int64(_PRIME))
            for factor in (None, None, x):
                power = self("Mod", self("Mul", power, factor or power), np.int64(_PRIME))
            counters = power
        bits = self("Cast", self("Div", counters, np.int64(256)), to=TensorProto.FLOAT)
        return self("Mul", self("Add", bits, np.float32(0.5)), np.float32(2**-23))


def definition(
    kind: str, name: str, attributes: Mapping[str, onnx.AttributeProto], opset: int
) -> onnx.FunctionProto:
    """Without a `seed` among the attributes, the node's `name` is its seed."""
    given = {key: helper.get_attribute_value(x) for key, x in attributes.items()}
    like = kind.endswith(("Like", "Bernoulli"))
    if opset < 11 or not (like or "shape" in given):
        raise Error("it needs opset 11 or later, and a shape; export the model again")
    f, seed = _Function(), zlib.crc32(repr(given.get("seed", name)).encode())
    sizes = f("Shape", "x") if like else f.constant(np.array(given["shape"], np.int64))
    count = f("Size", "x") if like else f.constant(np.prod(given["shape"], dtype=np.int64))
    counters = f("Reshape", f("Range", np.int64(0), count, np.int64(1)), sizes)
    keys = np.random.RandomState(seed).randint(_PRIME, size=(2, _ROUNDS)).tolist()
    y = f.uniform(counters, keys[0])
    if kind == "Bernoulli":
        y = f("Less", y, f("Cast", "x", to=TensorProto.FLOAT))
    elif "Normal" in kind:  # by Box and Muller's method
        radius = f("Sqrt", f("Mul", f("Log", y), np.float32(-2)))
        y = f(
            "Mul", radius, f("Cos", f("Mul", f.uniform(counters, keys[1]), np.float32(2 * np.pi)))
        )
        y = f(
            "Add", f("Mul", y, np.float32(given.get("scale", 1))), np.float32(given.get("mean", 0))
        )
    else:
        low, high = given.get("low", 0), given.get("high", 1)
        y = f("Add", f("Mul", y, np.float32(high - low)), np.float32(low))
    if "dtype" in given or not like or opset < 15:
        y = f("Cast", y, to=given.get("dtype", TensorProto.FLOAT))
    else:
        y = f("CastLike", y, "x")
    opsets = [helper.make_opsetid("", opset)]
    return helper.make_function("accc", kind, ["x"] * like, [y], f.nodes, opsets)
