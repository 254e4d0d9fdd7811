"""Ops that are imported through the function by which ONNX itself defines them."""

import numpy as np
import onnx
from onnx import helper

from accc.dialects.nn.builder import NnBuilder
from accc.frontend.onnx import noise
from accc.frontend.onnx.ops.entries import type_of
from accc.frontend.onnx.ops.node import Node, Results, imports
from accc.runtime.errors import Error

# The values that these attributes may have. A definition would take any other for one of them.
_CHOICES = {
    "qk_matmul_output_mode": (0, 1, 2, 3),
    "reduction": ("mean", "sum", "none"),
    "approximate": ("none", "tanh"),
    **dict.fromkeys(("is_causal", "interleaved", "align_corners", "periodic"), (0, 1)),
}


def _definition(node: Node, schema: onnx.defs.OpSchema) -> onnx.FunctionProto:
    if not schema.has_context_dependent_function:  # type: ignore[attr-defined]
        return schema.function_body
    inputs = [f"x{i}" * node.has(i) for i in range(len(node.operands))]
    outputs = [f"y{i}" * (wanted or not i) for i, wanted in enumerate(node.needed)]
    proto = helper.make_node(node.op_type, inputs, outputs)
    for name, attribute in node.attributes.items():
        proto.attribute.add().CopyFrom(attribute)
        proto.attribute[-1].name = name
    types = [
        helper.make_tensor_type_proto(
            helper.np_dtype_to_tensor_dtype(np.dtype(type_of(node.entry(i)).name)), node.shape(i)
        )
        if name
        else onnx.TypeProto()
        for i, name in enumerate(inputs)
    ]
    versions = schema.context_dependent_function_opset_versions  # type: ignore[attr-defined]
    try:
        text = schema.get_context_dependent_function_with_opset_version(  # type: ignore[attr-defined]
            min(versions), proto.SerializeToString(), [t.SerializeToString() for t in types]
        )
    except (RuntimeError, onnx.shape_inference.InferenceError) as error:
        raise Error(f"its attributes and inputs do not fit together: {error}") from error
    function: onnx.FunctionProto = onnx.FunctionProto.FromString(text)
    if not function.node:
        raise Error("its attributes and inputs do not fit together; export the model again")
    return function


@imports("Attention", "RotaryEmbedding", "SwiGLU", "GeGLU", "AffineGrid", "CenterCropPad")
@imports("NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss")
@imports("HannWindow", "HammingWindow", "BlackmanWindow")
def _defined(b: NnBuilder, node: Node) -> Results:
    schema = node.schema
    if schema is None:
        raise Error(f"opset {node.opset} does not have it; export the model with a later one")
    for position in range(schema.min_input):
        node.entry(position)
    for name in node.attributes.keys() & _CHOICES.keys():
        node.choice(name, *_CHOICES[name])
    node.ignore(*node.attributes)  # the function reads them
    defaults = {
        name: a.default_value for name, a in schema.attributes.items() if a.default_value.name
    }
    attributes = defaults | dict(node.attributes)
    return node.place.call(_definition(node, schema), node.operands, attributes, node.needed, True)


@imports(*noise.KINDS)
def _random(b: NnBuilder, node: Node) -> Results:
    function = noise.definition(node.op_type, node.name, node.attributes, node.opset)
    node.ignore(*node.attributes)
    node.place.draw(node.name)
    return node.place.call(function, node.operands, {}, node.needed, True)
