"""accc inside other people's programs."""

import ast
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import outside_compiler
import pytest
from models import SMALL
from support import ROOT, assert_close
from xdsl.dialects.test import Test, TestOp

import accc
from accc.backends.backend import Options, pipeline_for
from accc.dialects import looptree as lt
from accc.dialects import program
from accc.dialects.interpreter import interpret
from accc.dialects.text import new_context
from accc.dialects.weights import attach_weights
from accc.frontend.onnx.importer import import_onnx
from accc.targets import load_target


def python(*arguments):
    words = [sys.executable, *arguments]
    return subprocess.run(words, stdout=subprocess.PIPE, text=True, check=True).stdout


def test_the_outside_compiler_gets_tiled_nests_with_the_right_answer():
    module, weights = outside_compiler.compile_network()
    block = program.main_block(module)
    nests = [op for op in block.ops if isinstance(op, lt.NestOp)]
    assert len(nests) == 2
    assert all(any(isinstance(op, lt.ForOp) for op in nest.walk()) for nest in nests)
    (send,) = (op for op in block.ops if op.name == "mlp.send")
    block.last_op.operands = send.operands
    block.erase_op(send)
    x, (w1, w2) = np.eye(64, 256, dtype="f4"), weights.used_by(module).values()
    assert_close(interpret(module, weights, [x]), [np.tanh(np.tanh(x @ w1) @ w2)])


def test_the_solvers_need_no_ir():
    script = f"""
import runpy, sys
solution, packed = runpy.run_path({str(ROOT / "examples/solvers_only.py")!r})["schedule"]()
loaded = {{"xdsl", "onnx"}} & {{*sys.modules}}
print(solution.traffic == solution.lower_bound, bool(packed.offsets), loaded)
"""
    assert python("-c", script) == "True True set()\n"


def test_plain_xdsl_opt_finds_the_passes():
    script = "from xdsl.tools.xdsl_opt import main; main()"
    path = ROOT / "tests/lit/passes/allot_space.mlir"
    assert "looptree.nest" in python("-c", script, path, "-p", "convert-nn-to-looptree")


@pytest.mark.parametrize("target", ["npu", "cuda", "opencl", "mlir"])
def test_passes_leave_other_peoples_ops_alone(target):
    module, weights = import_onnx(SMALL["inverted_residual"]())
    block, ctx = program.main_block(module), new_context()
    ctx.load_dialect(Test)
    attach_weights(ctx, weights)
    value = next(op for op in block.ops if op.name == "nn.conv").result
    foreign = TestOp([], [value.type])
    value.replace_all_uses_with(foreign.results[0])
    foreign.operands = [value]
    block.insert_op_after(foreign, value.owner)
    for passes in pipeline_for(load_target(target), Options()).stages.values():
        for each in passes:
            each.apply(ctx, module)
            module.verify()
            assert foreign.parent is block and foreign.results[0].uses, each.name
            assert foreign.operand_types == foreign.result_types, each.name


def test_compiles_in_threads_share_nothing_and_print_nothing(tmp_path, capfd):
    def compiled(folder, name):
        path = accc.compile(SMALL[name](), tmp_path / folder, settings={"effort": 0}).path
        return (path / "manifest.json").read_text()

    names = ["inverted_residual", "other_ranks"]
    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(compiled, "ab", names)) == list(map(compiled, "cd", names))
    assert capfd.readouterr() == ("", "")


def test_library_code_neither_prints_nor_exits_nor_sets_globals():
    found = []
    for path in (*ROOT.glob("compiler/**/*.py"), *ROOT.glob("runtime/**/*.py")):
        if path.relative_to(ROOT).parts[1] not in ("cli", "__main__.py"):
            for node in ast.walk(ast.parse(path.read_text("utf-8"))):
                called = ast.unparse(node.func) if isinstance(node, ast.Call) else ""
                if isinstance(node, ast.Global) or called in ("print", "exit", "sys.exit"):
                    found.append(f"{path}:{node.lineno}")
    assert not found
