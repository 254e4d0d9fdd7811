"""ONNX's own node cases, through the `onnx.backend` adapter.

python tests/node_cases.py [--target NAME] [PATTERN]    prints what does not pass, and the counts
"""

import argparse
import contextlib
import re
import sys
import warnings
from collections import Counter

import numpy as np
import onnx

import accc
from accc.frontend.onnx import graph as onnx_graph
from accc.frontend.onnx import noise
from accc.frontend.onnx.ops import IMPORTERS
from accc.tools.onnx_backend import AcccBackend
from accc.tools.reference import float64_runner, reference_runner


def supported(nodes):
    return all(
        onnx_graph.kind_of(node) in IMPORTERS.keys() - noise.KINDS
        and all(supported(graph.node) for graph in onnx_graph.subgraphs(node))
        for node in nodes
    )


def cases():
    """Those that use supported ops alone. Cases of random ops expect the numbers of NumPy."""
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return [case for case in collect_testcases(None) if supported(case.model.graph.node)]


def _array(value):
    is_proto = isinstance(value, onnx.TensorProto)
    return onnx.numpy_helper.to_array(value) if is_proto else np.asarray(value)


def difference(case, results, outputs):
    """The first one, at the tolerances of ONNX's own runner."""
    for actual, expected in zip(results, map(_array, outputs), strict=True):
        if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
            return f"{actual.dtype}{actual.shape}, not {expected.dtype}{expected.shape}"
        rtol = max(case.rtol, 2**-6) if expected.dtype.name == "bfloat16" else case.rtol
        if expected.dtype.kind in "biu":
            close = actual == expected
        else:
            wide = (x.astype(np.float64) for x in (actual, expected))
            close = np.isclose(*wide, rtol, case.atol, equal_nan=True)
        if not close.all():
            return f"{actual[~close][:4]}, not {expected[~close][:4]}"
    return None


def outcome(case, target="npu"):
    """`passed`, `refused` or `wrong`, and why.

    Some cases expect more precision than their own graph has. Such a case is `as onnxruntime` if
    that misses it too, and accc agrees with it; or `as float64`, by the model in that format.
    """
    settings = {"residency": "off"} if target == "npu" else {}
    prepared = AcccBackend.prepare(case.model, target=target, settings=settings)
    graph = case.model.graph
    for inputs, outputs in case.data_sets:
        try:
            results = prepared.run(inputs)
        except accc.Error as error:
            return "refused", str(error)
        if problem := difference(case, results, outputs):
            feed = {value.name: _array(x) for value, x in zip(graph.input, inputs, strict=True)}
            for name, runner in (("onnxruntime", reference_runner), ("float64", float64_runner)):
                with contextlib.suppress(accc.Error):
                    exact = runner(case.model, feed, [value.name for value in graph.output])(feed)
                    peer = [x.astype(y.dtype) for x, y in zip(exact, results, strict=True)]
                    if difference(case, peer, outputs) and not difference(case, results, peer):
                        return f"as {name}", problem
            return "wrong", problem
    return "passed", ""


def main(selected, target):
    counts = Counter()
    for case in selected:
        verdict, reason = outcome(case, target)
        counts[verdict] += 1
        if reason:
            print(f"{verdict} {case.name}: {reason.splitlines()[0]}", flush=True)
    print(f"{len(IMPORTERS)} ops, {counts.total()} cases: {dict(counts)}")
    return int(counts["wrong"] > 0)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="")
    parser.add_argument("--target", default="npu")
    arguments = parser.parse_args()
    sys.exit(main([x for x in cases() if re.search(arguments.pattern, x.name)], arguments.target))
