"""ONNX's own node cases, through the `onnx.backend` adapter.

python tests/node_cases.py [--target NAME] [PATTERN]    prints what does not pass, and the counts
"""

import argparse
import re
import sys
import warnings
from collections import Counter

import numpy as np
import onnx

import accc
from accc.analysis.onnx_backend import AcccBackend
from accc.frontend import onnx_graph
from accc.frontend.onnx_ops import IMPORTERS


def supported(nodes):
    return all(
        onnx_graph.kind_of(node) in IMPORTERS
        and all(supported(graph.node) for graph in onnx_graph.subgraphs(node))
        for node in nodes
    )


def cases():
    """Those that use supported ops alone."""
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return [case for case in collect_testcases(None) if supported(case.model.graph.node)]


def outcome(case, target="npu"):
    """`passed`, `refused` or `wrong`, and why. Tolerances are those of ONNX's own runner."""
    settings = {"effort": 0} if target == "npu" else {}
    prepared = AcccBackend.prepare(case.model, target=target, settings=settings)
    for inputs, outputs in case.data_sets:
        try:
            results = prepared.run(inputs)
        except accc.Error as error:
            return "refused", str(error)
        for actual, expected in zip(results, outputs, strict=True):
            if isinstance(expected, onnx.TensorProto):
                expected = onnx.numpy_helper.to_array(expected)
            expected = np.asarray(expected)
            if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
                return (
                    "wrong",
                    f"{actual.dtype}{actual.shape}, not {expected.dtype}{expected.shape}",
                )
            rtol = max(case.rtol, 2**-6) if expected.dtype.name == "bfloat16" else case.rtol
            if expected.dtype.kind in "biu":
                close = actual == expected
            else:
                wide = (x.astype(np.float64) for x in (actual, expected))
                close = np.isclose(*wide, rtol, case.atol, equal_nan=True)
            if not close.all():
                return "wrong", f"{actual[~close][:4]}, not {expected[~close][:4]}"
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
