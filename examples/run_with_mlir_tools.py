"""Runs a folder of `--target mlir` with upstream's command-line tools, without Python bindings.

python examples/run_with_mlir_tools.py DIR

It takes `mlir-opt` and `mlir-runner` from PATH, with or without Debian's suffix `-22`.
"""

import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import numpy.typing as npt

import accc.runtime.mlir.lowering as lowering
from accc.runtime.artifact import TensorSpec, read_manifest
from accc.runtime.formats import numpy_type

Array = npt.NDArray[np.generic]


def tool(name: str) -> str:
    return shutil.which(f"{name}-22") or name


def harness(inputs: Sequence[TensorSpec], outputs: Sequence[TensorSpec]) -> str:
    """A function that reads the inputs from standard input, and writes the outputs after it."""
    specs = [*inputs, *outputs]
    types = [lowering.memref_type(spec.shape, spec.dtype) for spec in specs]

    def transfer(i: int, function: str, file: int) -> str:
        return f"""
  %p{i} = memref.extract_aligned_pointer_as_index %m{i} : {types[i]} -> index
  %f{i} = arith.constant {file} : i32
  %n{i} = arith.constant {specs[i].nbytes} : index
  %r{i} = call @{function}(%f{i}, %p{i}, %n{i}) : (i32, index, index) -> index"""

    arguments = ", ".join(f"%m{i}" for i in range(len(specs)))
    return "\n".join(
        [
            "func.func private @read(i32, index, index) -> index",
            "func.func private @write(i32, index, index) -> index",
            "func.func @main() {",
            *(f"  %m{i} = memref.alloc() : {type}" for i, type in enumerate(types)),
            *(transfer(i, "read", 0) for i in range(len(inputs))),
            f"  call @{lowering.ENTRY}({arguments}) : ({', '.join(types)}) -> ()",
            *(transfer(i, "write", 1) for i in range(len(inputs), len(specs))),
            "  return\n}",
        ]
    )


def execute(
    text: str, inputs: Sequence[Array], outputs: Sequence[TensorSpec], *options: str
) -> list[Array]:
    """Call the function @model of `text`, whose arguments are the inputs and then the outputs."""
    specs = [TensorSpec("", x.shape, x.dtype.name) for x in inputs]
    with tempfile.TemporaryDirectory() as scratch:
        source, lowered, given, taken = (Path(scratch, name) for name in "abcd")
        source.write_text(f"{harness(specs, outputs)}\n{text}", "utf-8")
        given.write_bytes(b"".join(x.tobytes() for x in inputs))
        pipeline = f"--pass-pipeline={lowering.PIPELINE}"
        subprocess.run([tool("mlir-opt"), pipeline, source, "-o", lowered], check=True)
        with given.open("rb") as stdin, taken.open("wb") as stdout:
            words = [tool("mlir-runner"), "--entry-point-result=void", "-O1", *options, lowered]
            subprocess.run(words, stdin=stdin, stdout=stdout, check=True)
        with taken.open("rb") as file:
            flat = [np.frombuffer(file.read(x.nbytes), numpy_type(x.dtype)) for x in outputs]
    return [x.reshape(spec.shape) for x, spec in zip(flat, outputs, strict=True)]


def run(folder: Path, inputs: Sequence[Array]) -> list[Array]:
    outputs = list(map(TensorSpec.from_json, read_manifest(folder)["outputs"]))
    return execute((folder / lowering.MODEL).read_text("utf-8"), inputs, outputs)


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(f"usage: {sys.argv[0]} DIR")
    manifest = read_manifest(Path(sys.argv[1]))
    ones = [np.ones(x["shape"], numpy_type(x["dtype"])) for x in manifest["inputs"]]
    for spec, result in zip(manifest["outputs"], run(Path(sys.argv[1]), ones), strict=True):
        print(spec["name"], result)
