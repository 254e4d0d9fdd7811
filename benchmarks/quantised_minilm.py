"""Quantised MiniLM on `npu`, which amplifies rounding too much to be compared as a whole.

python benchmarks/quantised_minilm.py

Each node is compiled alone and given onnxruntime's inputs. Then the whole model's error against
float MiniLM is set beside onnxruntime's.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import onnx
from onnx import helper

import accc
from accc.runtime.deviation import relative_error
from accc.tools.reference import reference, reference_runner

sys.path.insert(0, str(Path(__file__).parent.parent / "examples"))
import networks

TOKENS, SAMPLES = 32, 16
SETTINGS = {"residency": "off"}


def sample(seed: int) -> dict[str, np.ndarray]:
    ids = np.random.default_rng(seed).integers(2000, 12000, (1, TOKENS))
    ids[0, [0, -1]] = 101, 102
    return {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}


def node_by_node(model: onnx.ModelProto, folder: Path) -> tuple[int, int, float]:
    """The nodes that compute on data, their most steps off in integers, and their float error."""
    graph, feed = model.graph, sample(0)
    names = [name for node in graph.node for name in node.output]
    values = feed | dict(zip(names, reference(model, feed, names), strict=True))
    values |= {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in graph.initializer}
    varying, count, steps, error = set(feed), 0, 0, 0.0
    for node in graph.node:
        if node.op_type == "Shape" or varying.isdisjoint(node.input):
            continue
        varying.update(node.output)
        g = networks.Graph()
        for name in dict.fromkeys(node.input):
            x = values[name]
            g.input(name, x.shape, x.dtype.name) if name in varying else g.constant(x, name)
        results = [onnx.ValueInfoProto(name=name) for name in node.output]
        alone = helper.make_graph([node], "node", g.inputs, results, g.initializers)
        accc.compile(
            helper.make_model(alone, opset_imports=model.opset_import), folder, None, SETTINGS
        )
        actual = accc.runtime.load(folder).run(None, {x.name: values[x.name] for x in g.inputs})
        for got, wanted in zip(actual, map(values.get, node.output), strict=True):
            if wanted.dtype.kind == "f":
                error = max(error, relative_error(got, wanted))
            else:
                steps = max(steps, int(abs(got.astype(np.int64) - wanted).max()))
        count += 1
    return count, steps, error


def main() -> int:
    model, exact = networks.minilm(True, TOKENS), networks.minilm(False, TOKENS)
    outputs = [model.graph.output[0].name]
    with tempfile.TemporaryDirectory() as scratch:
        count, steps, error = node_by_node(model, Path(scratch, "node"))
        program = accc.compile(model, Path(scratch, "whole"), settings=SETTINGS)
        session = accc.runtime.load(program.path)
    print(f"{count} nodes: integers are at most {steps} steps off, and floats {error:.1e}")
    peer, truth = (reference_runner(each, sample(0), outputs) for each in (model, exact))
    errors = [
        [relative_error(y[0], truth(feed)[0]) for y in (session.run(None, feed), peer(feed))]
        for feed in map(sample, range(SAMPLES))
    ]
    own, theirs = np.mean(errors, 0)
    share = program.report["offloaded_macs"] / program.report["macs"]
    print(
        f"mean error against float: {own:.4f}, onnxruntime {theirs:.4f}, ratio {own / theirs:.2f}"
    )
    print(f"{share:.1%} of the MACs are on the accelerator")
    return int(steps > 1 or error > 1e-4 or own > 1.25 * theirs)


if __name__ == "__main__":
    sys.exit(main())
