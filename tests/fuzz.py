"""Coverage-guided fuzzing of the importer, and of the parsers of settings, shapes and files.

pip install atheris
python tests/fuzz.py importer|parsers FINDINGS -max_total_time=300

Any exception but accc.Error is a finding. Each distinct one is saved in FINDINGS, and fuzzing goes
on. Findings belong in tests/unit/test_fuzz_findings.py once they are fixed.
"""

import contextlib
import json
import logging
import random
import sys
import tempfile
import traceback
from pathlib import Path

import atheris

sys.path.insert(0, str(Path(__file__).parent.parent / "examples"))
_OURS = ["accc.frontend", "accc.targets", "accc.cli.options", "accc.tools.inputs"]
with atheris.instrument_imports(include=[*_OURS, "accc.dialects.nn", "accc.runtime.artifact"]):
    import accc
    from accc.cli.options import parse_settings, parse_shapes
    from accc.frontend.onnx.importer import import_onnx
    from accc.frontend.onnx.ops import IMPORTERS
    from accc.frontend.onnx.ops.einsum import parse_equation
    from accc.targets import load_target
    from accc.tools.inputs import read_inputs

import numpy as np  # noqa: E402
import onnx  # noqa: E402
from google.protobuf.message import DecodeError  # noqa: E402

from accc.runtime.artifact import TensorSpec  # noqa: E402

CASES = Path(__file__).parent / "onnx_cases"
SCRATCH = tempfile.TemporaryDirectory()
FILE, FOLDER = Path(SCRATCH.name, "file"), Path(SCRATCH.name, "out")
NUMBERS = [0, 1, 2, 3, -1, -2, 5, 7, 16, 1000, 2**31 - 1, 2**40, 2**63 - 1, -(2**63)]


def importer(data):
    FILE.write_bytes(data)
    import_onnx(FILE)[0].verify()


def mutate_model(data, limit, seed):
    """Mostly one field of the model, since changed bytes seldom get past protobuf."""
    r = random.Random(seed)
    try:
        model = onnx.ModelProto.FromString(data)
    except DecodeError:
        model = onnx.ModelProto()
    graph = model.graph
    if not graph.node or r.random() < 0.15:
        return atheris.Mutate(data, limit)
    node, names = r.choice(graph.node), ["", *(x.name for x in (*graph.input, *graph.initializer))]
    with contextlib.suppress(IndexError, ValueError, TypeError):
        match r.randrange(9):
            case 0:
                domain, _, node.op_type = r.choice(sorted(IMPORTERS)).rpartition(".")
                node.domain = domain
                del node.attribute[r.randrange(2) * 99 :]
            case 1:
                node.input[r.randrange(len(node.input) + 1) :] = r.choices(names, k=r.randrange(3))
            case 2:
                node.input[r.randrange(len(node.input))] = r.choice(names)
            case 3:
                attribute = r.choice(node.attribute)
                attribute.i, attribute.f = r.choice(NUMBERS), r.choice([*NUMBERS, float("nan")])
                attribute.ints[r.randrange(len(attribute.ints))] = r.choice(NUMBERS)
            case 4:
                attribute = r.choice(node.attribute)
                r.choice([lambda: node.attribute.remove(attribute), attribute.ints.pop])()
            case 5:
                dims = r.choice(graph.input).type.tensor_type.shape.dim
                r.choice([dims.add, dims.pop, lambda: r.choice(dims)])().dim_value = r.choice(
                    NUMBERS
                )
            case 6:
                r.choice(graph.input).type.tensor_type.elem_type = r.randrange(28)
            case 7:
                shape = [r.randrange(4) for _ in range(r.randrange(3))]
                values = np.resize(r.choices(NUMBERS, k=4), shape).astype(r.choice("qqf?"))
                name = r.choice(node.input)
                old = [x for x in graph.initializer if x.name == name]
                (old or [graph.initializer.add()])[0].CopyFrom(
                    onnx.numpy_helper.from_array(values, name)
                )
            case 8:
                model.opset_import[0].version = r.randrange(5, 31)
    return model.SerializeToString()[:limit]


def model_seeds():
    import node_cases

    yield from (path.read_bytes() for path in CASES.glob("*/model.onnx"))
    for case in node_cases.cases():
        if "expanded" not in case.name:
            for value, x in zip(case.model.graph.input, case.data_sets[0][0], strict=False):
                if isinstance(x, np.ndarray | np.generic) and x.size < 9 and x.dtype.kind in "ifb":
                    case.model.graph.initializer.append(
                        onnx.numpy_helper.from_array(np.asarray(x), value.name)
                    )
            yield case.model.SerializeToString()


def _from_file(read):
    def parse(data):
        FILE.write_bytes(data)
        read(str(FILE))

    return parse


def _manifest(data):
    (FOLDER / "manifest.json").write_bytes(data)
    session = accc.runtime.load(FOLDER)
    session.run(None, {"x": np.zeros((1, 3, 6), np.float32)})


def _text(data):
    return data.decode(errors="surrogateescape")


PARSERS = [
    lambda data: parse_shapes([_text(data)]),
    lambda data: load_target("npu", parse_settings([_text(data)])),
    lambda data: parse_equation(_text(data), [2, 3]),
    _from_file(load_target),
    _from_file(lambda path: read_inputs([path], [TensorSpec("x", (2,), "float32")])),
    _manifest,
]


def parsers(data):
    if data:
        PARSERS[data[0] % len(PARSERS)](data[1:])


def parser_seeds():
    yield from (b"\0x=1x3x224x224", b"\0a=[1, 2]", b"\1buffer=0.5 MiB", b"\1ops=conv,pad")
    yield from (b"\1format=int8", b"\2ij,...jk->...ik")
    for path in Path(accc.__file__).parent.glob("targets/*.toml"):
        lines = (line for line in path.read_bytes().splitlines(True) if not line.startswith(b"#"))
        yield b"\3" + b"".join(lines)
    yield b"\4" + onnx.numpy_helper.from_array(np.ones(2), "x").SerializeToString()
    for save in (np.save, np.savez, np.savez_compressed):
        with FILE.open("wb") as file:
            save(file, np.ones(2))
        yield b"\4" + FILE.read_bytes()
    model = '<ir_version: 9, opset_import: ["": 17]> g (float[1,3,6] x) => (y) { y = Relu(x) }'
    accc.compile(onnx.parser.parse_model(model), FOLDER)
    yield b"\5" + json.dumps(json.loads((FOLDER / "manifest.json").read_text())).encode()


def main():
    name, findings, *options = sys.argv[1:]
    run, seeds = {"importer": (importer, model_seeds), "parsers": (parsers, parser_seeds)}[name]
    (corpus := Path(findings, f"{name}_corpus")).mkdir(parents=True, exist_ok=True)
    for i, seed in enumerate(() if run is importer and any(corpus.iterdir()) else seeds()):
        (corpus / f"seed{i}").write_bytes(seed)
    logging.disable()

    def attempt(data):
        try:
            run(data)
        except accc.Error:
            pass
        except Exception as error:
            frames = traceback.extract_tb(error.__traceback__)
            last = [
                x for x in frames if "site-packages" not in x.filename and "/lib/" not in x.filename
            ][-1]
            path = Path(
                findings, f"{type(error).__name__}_{Path(last.filename).stem}_{last.lineno}"
            )
            if not path.exists():
                path.write_bytes(data)
                print(f"FOUND {path.name}: {str(error)[:200]!r}", flush=True)

    mutator = {"custom_mutator": mutate_model} if run is importer else {}
    atheris.Setup([sys.argv[0], str(corpus), "-max_len=8192", *options], attempt, **mutator)
    atheris.Fuzz()


if __name__ == "__main__":
    main()
