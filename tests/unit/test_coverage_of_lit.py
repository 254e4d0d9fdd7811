import pytest
from support import ROOT

from accc.passes.registry import DIALECTS, PASSES

LIT = "\n".join(path.read_text() for path in (ROOT / "tests" / "lit").rglob("*.mlir"))
RUNS = "\n".join(line for line in LIT.splitlines() if line.startswith("// RUN:"))


@pytest.mark.parametrize("name", PASSES)
def test_every_pass_has_a_lit_test(name):
    assert PASSES[name]().name == name
    assert name in RUNS


def test_every_op_has_a_lit_test():
    names = [op.name for dialect in DIALECTS.values() for op in dialect().operations]
    assert [name for name in names if name not in LIT] == []
