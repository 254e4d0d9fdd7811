"""Every op has a lit test, and every pass has one that fails without it."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from support import ROOT

from accc.passes.registry import DIALECTS, PASSES

LIT = {path: path.read_text() for path in sorted((ROOT / "tests" / "lit").rglob("*.mlir"))}


def runs_of(name):
    """The RUN lines that check a result of the pass, each without it."""
    step = rf"(?<![\w-]){name}(?![\w-])(\{{[^}}]*\}})?"
    for path, text in LIT.items():
        for line in re.findall(r"// RUN: (.*\| filecheck .*)", text):
            if re.search(step, line) and "--verify-diagnostics" not in line:
                yield re.sub(step, "dce", line).replace("%s", shlex.quote(str(path)))


@pytest.mark.parametrize("name", PASSES)
def test_every_pass_has_a_lit_test(name):
    assert PASSES[name]().name == name
    assert any(runs_of(name))


@pytest.mark.slow
@pytest.mark.parametrize("name", PASSES)
def test_a_lit_test_notices_that_its_pass_did_nothing(name, tmp_path):
    options = {"env": {"PATH": f"{Path(sys.executable).parent}:/usr/bin:/bin"}, "cwd": tmp_path}
    runs = (
        subprocess.run(line, shell=True, capture_output=True, text=True, check=False, **options)
        for line in sorted(runs_of(name), key=lambda line: line.count(","))
    )
    assert any(run.returncode == 1 for run in runs)


def test_every_op_has_a_lit_test():
    names = [op.name for dialect in DIALECTS.values() for op in dialect().operations]
    assert [name for name in names if not any(name in text for text in LIT.values())] == []
