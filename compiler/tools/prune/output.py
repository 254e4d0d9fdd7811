"""Writes the pruned model, and replaces only a file that `accc prune` wrote."""

import hashlib
import os
from pathlib import Path

import onnx

from accc.frontend.onnx.file import read_model
from accc.runtime.errors import Error
from accc.runtime.files import Output
from accc.tools.prune.network import Network
from accc.tools.prune.store import runs_beside

# The metadata entry that holds a digest of the graph as it was written.
_MARK = "accc.pruned"


def _digest(model: onnx.ModelProto) -> str:
    return hashlib.sha256(model.graph.SerializeToString()).hexdigest()


def _is_ours(path: Path) -> bool:
    try:
        model, _ = read_model(path)
    except Error:
        return False
    return any(x.key == _MARK and x.value == _digest(model) for x in model.metadata_props)


def check_output(path: Path, source: Path) -> None:
    if os.path.isdir(path) or path.suffix == ".runs":
        raise Error(f"{path} is a folder's name; give -o a file such as pruned.onnx")
    if os.path.exists(path) and os.path.exists(source) and path.samefile(source):
        raise Error(f"{path} is the model to prune, and would be lost; change -o")
    Output(path, _is_ours).check()
    folder = next(p for p in (runs_beside(path), *path.absolute().parents) if os.path.lexists(p))
    if not (os.path.isdir(folder) and os.access(folder, os.W_OK)):
        raise Error(
            f"cannot store the run: {folder} is not a folder that can be written; change -o"
        )


def write_model(network: Network, path: Path, source: Path) -> None:
    model = network.to_model()
    entries = {entry.key: entry.value for entry in model.metadata_props}
    onnx.helper.set_model_props(model, entries | {_MARK: _digest(model)})
    content = model.SerializeToString()
    try:
        onnx.checker.check_model(content)
    except onnx.checker.ValidationError as error:
        raise Error(f"the pruned model fails onnx.checker; does {source}? {error}") from error
    check_output(path, source)
    Output(path, _is_ours).write(content)
