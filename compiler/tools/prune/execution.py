"""Runs networks, whole or a few nodes at a time, in onnxruntime."""

import os
from collections.abc import Iterator, Mapping, Sequence
from math import prod
from typing import Any

import numpy as np
import onnx
import onnxruntime

from accc.runtime.data import Data
from accc.runtime.errors import Error
from accc.tools.prune.network import Network, reads

Feed = Mapping[str, Any]

# Elements of a batch's largest tensor. Larger batches fall out of the cache, and run slower.
_BATCH_ELEMENTS = 1 << 17


def _threads() -> int:
    """As many as NumPy's BLAS uses."""
    asked = os.environ.get("OMP_NUM_THREADS", "")
    if asked.isdecimal() and int(asked):
        return int(asked)
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else 0


def run(
    model: onnx.ModelProto, feeds: Sequence[Feed], optimise: bool = True
) -> Iterator[dict[str, Any]]:
    """The model's outputs for each feed."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = _threads()
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    if not optimise:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    inputs, outputs = ([value.name for value in x] for x in (model.graph.input, model.graph.output))
    try:
        session = onnxruntime.InferenceSession(
            model.SerializeToString(), options, ["CPUExecutionProvider"]
        )
        for feed in feeds:
            values = session.run(outputs, {name: feed[name] for name in inputs})
            yield dict(zip(outputs, values, strict=True))
    except Exception as error:  # onnxruntime's errors share no base class
        raise Error(f"onnxruntime cannot run the model on this data: {error}") from error


def fixed_batch(network: Network) -> int | None:
    shapes = [value.type.tensor_type.shape.dim for value in network.shell.graph.input]
    return max((dims[0].dim_value for dims in shapes if dims), default=0) or None


def largest_tensor(network: Network) -> int:
    """In elements for one sample."""
    return max(1, max(map(prod, network.shapes.values())) // network.batch)


def feeds_of(network: Network, samples: Data) -> list[Feed]:
    """If the model fixes its batch size, the last batch is filled up with the first samples."""
    if size := fixed_batch(network):
        samples = samples[np.arange(len(samples) + -len(samples) % size) % len(samples)]
    size = size or int(np.clip(_BATCH_ELEMENTS // largest_tensor(network), 1, 256))
    return [batch.inputs for batch in samples.batches(size)]


class Stepper:
    """Walks through a network on every batch, and keeps only the tensors that are still needed.

    The network's constants may be replaced between steps, until a step has used them.
    """

    def __init__(self, network: Network, feeds: Sequence[Feed]) -> None:
        self._network = network
        self._live = [dict(feed) for feed in feeds]
        self._pending = list(network.nodes)

    def compute(self, names: Sequence[str]) -> list[dict[str, Any]]:
        nodes = self._network.needed(names, self._live[0])
        done = {id(node) for node in nodes}
        self._pending = [node for node in self._pending if id(node) not in done]
        wanted = {name for node in self._pending for name in reads(node)}.union(names)
        if made := [name for node in nodes for name in node.output if name in wanted]:
            results = run(self._network.part(made, self._live[0]), self._live)
            for live, values in zip(self._live, results, strict=True):
                live.update(values)
                for name in live.keys() - wanted:
                    del live[name]
        return self._live
