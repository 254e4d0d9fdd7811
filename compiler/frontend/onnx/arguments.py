"""A model's inputs, as the arguments of its function, as constants, or as a cache."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import onnx
from xdsl.ir import Block, SSAValue

from accc.dialects.attributes import tensor_type
from accc.dialects.nn.builder import Value, check_folded_size, check_size
from accc.frontend.batches import Shapes
from accc.frontend.binding import Binding, as_array, fixed_value
from accc.frontend.element_types import ElementType
from accc.frontend.onnx.ops.entries import Entry, typed
from accc.frontend.onnx.ops.lengths import Count
from accc.frontend.onnx.signature import bound_symbols, declared_inputs, input_shapes
from accc.frontend.onnx.state import State
from accc.runtime.artifact import CACHE_LENGTH
from accc.runtime.errors import Error, suggestion
from accc.runtime.formats import Array, numpy_type


@dataclass
class Arguments:
    """`symbolic` are the inputs whose first size the model leaves open.

    Those that are `fixed`, or `empty`, have an entry and no argument. `symbols` names the later
    axes that --dim or --cache has sized.
    """

    sizes: dict[str, tuple[int, ...]]
    symbolic: list[str]
    state: State
    entries: dict[str, Entry] = field(default_factory=dict)
    names: dict[SSAValue, str] = field(default_factory=dict)
    fixed: dict[str, Array] = field(default_factory=dict)
    empty: dict[str, Array] = field(default_factory=dict)
    symbols: dict[str, list[str]] = field(default_factory=dict)


def add_arguments(
    block: Block,
    inputs: Sequence[onnx.ValueInfoProto],
    outputs: Sequence[str],
    shapes: Shapes,
    binding: Binding,
) -> Arguments:
    declared, shapes = declared_inputs(inputs), dict(shapes)
    for name, value in binding.fixed.items():
        if name not in declared:
            raise Error(f"--fix: the model has no input {name!r}; {suggestion(name, declared)}")
        own, given = declared[name].shape.dim, as_array(name, value).shape
        static = all(d.dim_value in (n, 0, -1) for d, n in zip(own, given, strict=False))
        if given and declared[name].HasField("shape") and (len(own) != len(given) or not static):
            raise Error(f"--fix: a value of shape {list(given)} does not suit the input {name!r}")
        shapes |= {name: given} if given else {}
    bound = bound_symbols(declared, shapes, binding.dims)
    open_inputs = {name: x for name, x in declared.items() if name not in shapes}
    state = State.of(declared, open_inputs, outputs, binding, bound)
    found = Arguments(*input_shapes(declared, shapes, bound, state.sizes()), state)

    def argument(name: str, shape: Sequence[int], format: str) -> SSAValue:
        added = block.insert_arg(tensor_type(shape, format), len(block.args))
        found.names[added] = name
        return added

    count = None
    if state.capacity:
        count = Count(state.capacity, argument(CACHE_LENGTH, (), "int32"))
    for name, tensor in declared.items():
        shape, held = found.sizes[name], binding.fixed
        try:
            element = ElementType.of(tensor.elem_type)
            check_size(shape)
        except Error as error:
            raise Error(f"the input {name!r}: {error}") from error
        if name in state.pairs and 0 in shape:
            raise Error(f"--state: the input {name!r} is empty")
        tensor_value: Value
        if name in held:
            check_folded_size(shape, element.format)
            tensor_value = found.fixed[name] = fixed_value(name, held[name], shape, element.format)
        elif 0 in shape:
            tensor_value = found.empty[name] = np.empty(shape, numpy_type(element.format))
        else:
            tensor_value = argument(name, shape, element.format)
            symbols = ["", *(str(x.dim_param) for x in tensor.shape.dim[1:])]
            sized = (binding.dims or state.capacity) and name not in (*shapes, *state.pairs)
            found.symbols |= {name: symbols} if sized and any(symbols) else {}
        if count and name in state.axes:
            found.entries[name] = state.entry(name, tensor_value, count)
        else:
            found.entries[name] = typed(tensor_value, element)
    return found
