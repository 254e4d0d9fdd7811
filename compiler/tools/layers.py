"""Finds the first layer of a compiled program whose result departs from onnxruntime's.

Nothing is unfused for this. A layer is judged by the result of the last ONNX node that it holds.
"""

import json
import logging
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from accc.driver.compile import compile
from accc.frontend.onnx import graph as onnx_graph
from accc.frontend.onnx.file import Model, read_model
from accc.runtime import Error, Session, load
from accc.runtime.artifact import REPORT, Artifact
from accc.runtime.deviation import relative_error
from accc.runtime.formats import FLOATS, Array
from accc.runtime.numbers.spec import Spec
from accc.tools.folders import as_compiled
from accc.tools.reference import reference

_log = logging.getLogger("accc")


@dataclass(frozen=True)
class LayerError:
    """`nodes` are fused in one layer, whose result is the model's `tensor`."""

    node: str
    nodes: Sequence[str]
    tensor: str
    relative_error: float


@dataclass(frozen=True)
class _Probe:
    """A layer that completes the node at `position` in the model, and that node's outputs."""

    position: int
    layer: Mapping[str, Any]
    tensors: Sequence[str]


def compare_layers(
    folder: Path, session: Session, model: Model, inputs: Mapping[str, Array]
) -> list[LayerError]:
    """The error of each layer that can be observed, in the model's order, on the first batch."""
    artifact = Artifact(folder)
    graph = read_model(model := as_compiled(model, artifact.manifest)).proto.graph
    shapes = {spec.name: spec.shape for spec in session.get_inputs()}
    feed = {k: x[: shapes[k][0]] if shapes.get(k) else x for k, x in inputs.items()}
    outputs = [spec.name for spec in session.get_outputs()]
    probes = _probes(artifact.json(REPORT)["layers"], graph, outputs)
    names = list(dict.fromkeys(name for probe in probes.values() for name in probe.tensors))
    if not names:
        return []
    expected = dict(zip(names, reference(model, feed, names), strict=True))
    found: dict[int, LayerError] = {}

    def watch(number: int, value: Array) -> None:
        if (probe := probes.get(number)) is not None:
            errors = [
                (e, x) for x in probe.tensors for e in _errors(value, expected[x], probe.layer)
            ]
            if errors:
                error, tensor = min(errors)
                found[number] = LayerError(probe.layer["name"], probe.layer["nodes"], tensor, error)

    if session.WATCHES:
        session.watch = watch
        try:
            session.run(None, feed)
        finally:
            session.watch = None
    else:
        values = _recompiled(artifact.manifest, model, feed, names)
        for number, probe in probes.items():
            watch(number, values[probe.tensors[0]])
    return [found[number] for number in sorted(found, key=lambda n: probes[n].position)]


def _probes(
    layers: Sequence[Mapping[str, Any]], graph: onnx.GraphProto, outputs: Sequence[str]
) -> dict[int, _Probe]:
    given = [value.name for value in (*graph.input, *graph.initializer)]
    given += [tensor.values.name for tensor in graph.sparse_initializer]
    nodes = onnx_graph.needed_nodes(graph.node, outputs, given)
    read = {*outputs, *(name for node in nodes for name in onnx_graph.reads(node))}
    positions: dict[str, list[int]] = {}
    for position, node in enumerate(nodes):
        positions.setdefault(onnx_graph.node_name(node), []).append(position)

    def outermost(name: str) -> str:
        """A node inside a function or a subgraph is named after the path to it."""
        while name and name not in positions:
            name = name.rpartition("/")[0]
        return name

    held = [set(map(outermost, layer["nodes"])) - {""} for layer in layers]
    last_layer = {name: number for number, names in enumerate(held) for name in names}
    probes = {}
    for number, names in enumerate(held):
        name = max(names, key=lambda name: positions[name][-1], default="")
        if name and last_layer[name] == number:
            tensors = [x for i in positions[name] for x in nodes[i].output if x in read]
            probes[number] = _Probe(positions[name][-1], layers[number], tensors)
    return probes


def _errors(value: Array, expected: Array, layer: Mapping[str, Any]) -> Iterator[float]:
    """One for each layout in which `value` may hold `expected`; none if it cannot hold it."""
    if not isinstance(expected, np.ndarray) or value.size != expected.size:
        return
    if "smoothed" in layer.get("formats", {}):  # its channels have scales of their own
        return
    if expected.dtype.name in FLOATS and (stored := layer.get("formats", {}).get("output")):
        value = value.astype(np.float64) * Spec.parse(stored).step
    elif (expected.dtype.name in FLOATS) != (value.dtype.name in FLOATS):
        return
    yield (error := relative_error(value.reshape(expected.shape), expected))
    if error > 1e-6:  # some targets store the channels last
        for first, last in combinations(range(expected.ndim), 2):
            parts = prod(expected.shape[:first]), prod(expected.shape[first:last]), -1
            turned = expected.reshape(parts).transpose(0, 2, 1)
            yield relative_error(value.reshape(turned.shape), turned)


def _recompiled(
    manifest: Mapping[str, Any], model: Model, feed: Mapping[str, Array], tensors: Sequence[str]
) -> dict[str, Array]:
    """For a program that cannot be watched. What ends a layer is stored anyway, so fusion stays."""
    _log.info("this target's layers are observed in a fresh compilation, with the same settings")
    settings = dict(manifest["target"])
    with tempfile.TemporaryDirectory(prefix="accc-") as scratch:
        target = Path(scratch, "target.toml")
        keys = [key for key in ("name", "backend", "accelerators") if key in settings]
        lines = [f"{key} = {json.dumps(settings.pop(key), ensure_ascii=False)}" for key in keys]
        target.write_text("\n".join(lines), "utf-8")
        shapes = {name: x.shape for name, x in feed.items()}
        try:
            program = compile(
                model, Path(scratch, "out"), target, settings, shapes, outputs=tensors
            )
        except Error as error:
            raise type(error)(f"--layers cannot compile the model again: {error}") from error
        session = load(program.path)
        values = session.run(tensors, {spec.name: feed[spec.name] for spec in session.get_inputs()})
    return dict(zip(tensors, values, strict=True))
