"""ONNX's own node cases. `python tests/node_cases.py` compiles and runs all of them."""

from collections import Counter

import node_cases
import pytest


@pytest.mark.slow
def test_a_twentieth_of_the_cases_on_npu():
    """Generating the cases takes longer than running these."""
    cases = sorted(node_cases.cases(), key=lambda case: case.name)[::20]
    verdicts = {case.name: node_cases.outcome(case) for case in cases}
    counts = Counter(verdict for verdict, _ in verdicts.values())
    assert {name: why for name, (verdict, why) in verdicts.items() if verdict == "wrong"} == {}
    assert counts["passed"] >= 0.95 * len(cases) > 75
