"""The arrays behind weight handles. They stay outside the IR, and never change."""

import hashlib
import zlib
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from xdsl import irdl
from xdsl.context import Context
from xdsl.dialects.builtin import ModuleOp, StringAttr, TensorType
from xdsl.ir import Operation, SSAValue
from xdsl.traits import Pure

from accc.dialects import program
from accc.dialects.attributes import (
    format_of,
    shape_of,
    tensor_type,
)
from accc.dialects.syntax import ClauseOp
from accc.runtime.artifact import read_weights
from accc.runtime.errors import Error
from accc.runtime.formats import Array, numpy_type


@irdl.irdl_op_definition
class WeightOp(ClauseOp):
    """A constant tensor. `handle` names its data in the weights file."""

    name = "nn.weight"
    handle = irdl.prop_def(StringAttr)
    result = irdl.result_def(TensorType)
    traits = irdl.traits_def(Pure())
    SYNTAX: ClassVar[str] = "$handle"

    def verify_(self) -> None:
        shape_of(self.result)
        format_of(self.result)


class Weights:
    """Arrays by handle. With `seeded`, a handle without data gets random values.

    `calibrated` has what calibration decided for arrays, by their `content_key`. The programs of a
    folder start from the same decisions, so that they round a weight alike and can share it.
    """

    def __init__(self, arrays: dict[str, Array] | None = None, seeded: bool = False) -> None:
        self._arrays = arrays or {}
        self._seeded = seeded
        self._taken = set(self._arrays)
        self._next = 0
        self.calibrated: dict[object, Any] = {}

    @staticmethod
    def open(module: ModuleOp, folder: Path, seeded: bool = False) -> "Weights":
        """The weights that a module names, relative to the folder of its text."""
        name = program.from_attribute(module.attributes.get(program.WEIGHTS))
        if name is not None and not (
            isinstance(name, str) and not Path(name).is_absolute() and ".." not in Path(name).parts
        ):
            raise Error(f"{program.WEIGHTS} must name a file in the IR's own folder, not {name!r}")
        weights = Weights(read_weights(folder / name) if name else {}, seeded)
        weights._taken.update(op.handle.data for op in module.walk() if isinstance(op, WeightOp))
        return weights

    def add(self, array: Array) -> WeightOp:
        """A new op for `array`, under a new handle."""
        while (handle := f"w{self._next}") in self._taken:
            self._next += 1
        self._taken.add(handle)
        self._arrays[handle] = array
        op = WeightOp.make([tensor_type(array.shape, array.dtype.name)], handle=handle)
        op.result.name_hint = handle
        return op

    def of(self, op: WeightOp) -> Array:
        handle, shape, format = op.handle.data, shape_of(op.result), format_of(op.result)
        if handle not in self._arrays:
            if not self._seeded:
                raise Error(f"the weight {handle!r} is not in the weights file")
            values = np.random.default_rng(zlib.crc32(handle.encode())).uniform(0.5, 1.5, shape)
            self._arrays[handle] = values.astype(numpy_type(format))
        array = self._arrays[handle]
        if (array.shape, array.dtype.name) != (shape, format):
            raise Error(
                f"the weight {handle!r} is {array.dtype}{list(array.shape)} in the weights file, "
                f"but {format}{list(shape)} in the IR"
            )
        return array

    def copy(self) -> "Weights":
        """It keeps the present arrays when this one drops them."""
        return Weights(dict(self._arrays), self._seeded)

    def constant(self, value: SSAValue) -> Array | None:
        return self.of(value.owner) if isinstance(value.owner, WeightOp) else None

    def used_by(self, root: Operation) -> dict[str, Array]:
        return {op.handle.data: self.of(op) for op in root.walk() if isinstance(op, WeightOp)}

    def drop_unused(self, root: Operation) -> None:
        used = {op.handle.data for op in root.walk() if isinstance(op, WeightOp)}
        self._arrays = {handle: x for handle, x in self._arrays.items() if handle in used}


def content_key(x: Array) -> object:
    """The same for equal arrays."""
    return x.dtype.name, x.shape, hashlib.sha256(x.ravel().view(np.uint8).data).digest()


def attach_weights(ctx: Context, weights: Weights) -> None:
    """Give passes their weights. A context is all that xDSL hands a pass beside the IR."""
    vars(ctx)["accc_weights"] = weights


def weights_of(ctx: Context, module: ModuleOp) -> Weights:
    """The attached weights, or else those that the module names, from the working folder."""
    if "accc_weights" not in vars(ctx):
        attach_weights(ctx, Weights.open(module, Path()))
    weights: Weights = vars(ctx)["accc_weights"]
    return weights
