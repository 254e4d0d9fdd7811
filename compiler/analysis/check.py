"""Compares a compiled program with onnxruntime."""

import os
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime

from accc.frontend import onnx_graph
from accc.frontend.onnx_file import Model, read_model
from accc.runtime.errors import Error
from accc.runtime.formats import Array
from accc.runtime.numbers.spec import Spec
from accc.targets.numerics import NodeFormats

# The relative error that is allowed where the narrowest format in use is this one.
_TOLERANCES = {"tf32": 1e-2, "float16": 1e-2, "bfloat16": 5e-2}
_DEFAULT_TOLERANCE = 1e-4
# VTA, FlexASR and HLSCNN round every layer's operands and results to about eight bits.
_OFFLOAD_TOLERANCE = 0.25
# With integer formats, this many steps of the narrowest one's range: 0.125 for eight bits.
_STEPS = 32


def relative_error(actual: Array, expected: Array) -> float:
    """|actual - expected| / |expected| in the 2-norm. What is not finite must match exactly."""
    if actual.shape != expected.shape:
        return float("inf")
    actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    finite = np.isfinite(actual) & np.isfinite(expected)
    if not np.array_equal(actual[~finite], expected[~finite], equal_nan=True):
        return float("inf")
    difference = np.linalg.norm(actual[finite] - expected[finite])
    return float(difference / (np.linalg.norm(expected[finite]) or 1.0))


def default_tolerance(manifest: Mapping[str, Any]) -> float:
    if manifest["backend"] == "offload":
        return _OFFLOAD_TOLERANCE
    settings = [manifest["target"].get(key) for key in ("format", "accumulator", "precision")]
    formats = [spec["dtype"] for spec in manifest["inputs"] + manifest["outputs"]]
    stored = [Spec.parse(settings[0] or "float32")]
    stored += NodeFormats.from_entries(manifest["target"].get("formats", ())).stored()
    rounded = [min(max(_STEPS / 2**spec.bits, 1e-2), 0.5) for spec in stored if spec.is_integer]
    names = settings + formats + [spec.family for spec in stored if spec.is_float]
    return max(rounded + [_TOLERANCES.get(name, _DEFAULT_TOLERANCE) for name in names])


def model_tolerance(model: Model) -> float:
    """What a model's own narrow types call for. One value that rounds the other way spreads."""
    graph = read_model(model)[0].graph
    if any(
        re.search("^QuantizeLinear|QLinear|DynamicQuantize", str(x.op_type)) for x in graph.node
    ):
        return _STEPS / 256
    types = {tensor.data_type for tensor in graph.initializer}
    types |= {a.i for x in graph.node if x.op_type == "Cast" for a in x.attribute if a.name == "to"}
    narrow = {onnx.TensorProto.FLOAT16: "float16", onnx.TensorProto.BFLOAT16: "bfloat16"}
    return max([_DEFAULT_TOLERANCE, *(_TOLERANCES[v] for k, v in narrow.items() if k in types)])


def reference(model: Model, inputs: Mapping[str, Array], outputs: Sequence[str]) -> list[Array]:
    """onnxruntime's values of any tensors of a model, with its optimisations off."""
    return reference_runner(model, inputs, outputs)(inputs)


def reference_runner(
    model: Model, inputs: Collection[str], outputs: Sequence[str]
) -> Callable[[Mapping[str, Array]], list[Array]]:
    """`reference`, for many sets of inputs."""
    original, folder = read_model(model)
    proto = onnx.ModelProto()
    proto.CopyFrom(original)
    graph = proto.graph
    # Declared shapes may be stale, or overridden by --shape or by a larger batch.
    del graph.value_info[:], graph.output[:]
    graph.output.extend(onnx.ValueInfoProto(name=name) for name in dict.fromkeys(outputs))
    for value in graph.input:
        if value.name in inputs:
            value.type.tensor_type.ClearField("shape")
    _drop_unused(graph, outputs, inputs)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.log_severity_level = 4
    if folder is not None:
        key = "session.model_external_initializers_file_folder_path"
        options.add_session_config_entry(key, os.fspath(Path(folder).resolve()))
    if (threads := os.environ.get("OMP_NUM_THREADS", "")).isdigit():  # a worker's share of cores
        options.intra_op_num_threads = int(threads)
    with _blaming_the_model():
        session = onnxruntime.InferenceSession(
            proto.SerializeToString(), options, ["CPUExecutionProvider"]
        )

    def run(feed: Mapping[str, Array]) -> list[Array]:
        with _blaming_the_model():
            return list(session.run(list(outputs), dict(feed)))

    return run


@contextmanager
def _blaming_the_model() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # onnxruntime's errors share no base class
        raise Error(f"onnxruntime cannot run the model; is it the compiled one? {error}") from error


def _drop_unused(graph: onnx.GraphProto, outputs: Sequence[str], fed: Collection[str]) -> None:
    """Remove what a cut with --outputs left behind: it may need inputs that the program lacks."""
    writers = {name: node for node in graph.node for name in node.output if name}
    needed, pending = set(), list(outputs)
    while pending:
        if (name := pending.pop()) not in needed:
            needed.add(name)
            pending += onnx_graph.reads(writers[name]) if name in writers else []
    for i in reversed(range(len(graph.node))):
        if needed.isdisjoint(filter(None, graph.node[i].output)):
            del graph.node[i]
    for i in reversed(range(len(graph.input))):
        if graph.input[i].name not in needed and graph.input[i].name not in fed:
            del graph.input[i]
