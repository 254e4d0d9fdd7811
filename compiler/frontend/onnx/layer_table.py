"""Turns a topology file of SCALE-Sim, which lists only the layers' sizes, into an ONNX model."""

import logging
import re
from collections.abc import Sequence
from math import prod
from pathlib import Path

import onnx
from onnx import helper

from accc.frontend.limits import MAX_FILE_BYTES
from accc.frontend.onnx.seeding import seeded
from accc.runtime import tables
from accc.runtime.errors import Error

_CONVOLUTION = (
    *("ifmap height", "ifmap width", "filter height", "filter width"),
    *("channels", "num filter", "strides"),
)
_PRODUCT = "m", "n", "k"
# Columns that some files have, each with the value that changes nothing.
_UNUSED = {"sparsity": "1:1", "batch size": "1"}
_EXPECTED = f"a header with a layer's name and {', '.join(_CONVOLUTION)}; or with M, N and K"
_OPSET, _IR_VERSION = 17, 8


def _names(row: tables.Row) -> list[str]:
    """SCALE-Sim reads by position, so its own files have plurals, and the width named twice."""
    known = {name.removesuffix("s"): name for name in _CONVOLUTION}
    names = [re.sub(r"[\s_]+", " ", name) for name in row.names]
    names = [known.get(name.removesuffix("s"), name) for name in names]
    if names[1:8] == ["ifmap width", *_CONVOLUTION[1:]]:
        names[1] = "ifmap height"
    return names


def _columns(row: tables.Row) -> Sequence[str]:
    return next((x for x in (_CONVOLUTION, _PRODUCT) if {*x} <= {*_names(row)}), ())


def _layer(name: str, sizes: Sequence[int]) -> tuple[onnx.NodeProto, list[int], list[int]]:
    """Its node, and the shapes of its input and its weights. With DP in its name, a convolution is
    depthwise: each channel has all the filters to itself."""
    wires = [f"{name}.input", f"{name}.weights"], [f"{name}.output"]
    if len(sizes) == len(_PRODUCT):
        m, n, k = sizes
        return helper.make_node("MatMul", *wires, name), [m, k], [k, n]
    height, width, rows, columns, channels, filters, stride = sizes
    if rows > height or columns > width:
        raise Error(f"its {rows}x{columns} filter is larger than its {height}x{width} input")
    # SCALE-Sim counts a last window that reaches over the edge.
    pads = [0, 0, (rows - height) % stride, (columns - width) % stride]
    groups = channels if "DP" in name else 1
    node = helper.make_node("Conv", *wires, name, strides=[stride] * 2, pads=pads, group=groups)
    return node, [1, channels, height, width], [filters * groups, channels // groups, rows, columns]


def read_layer_table(path: Path) -> onnx.ModelProto:
    """The layers are not connected. Each has its own input and output, and seeded weights."""
    rows = tables.read_rows(path, tables.read_text(path), lambda x: bool(_columns(x)), _EXPECTED)
    header, graph = next(rows), onnx.GraphProto(name="layers")
    columns, names = _columns(header), _names(header)
    if twice := [x for x in columns if names.count(x) > 1]:
        raise Error(f"{path} has two columns {twice[0]!r}")
    label = next((i for i, x in enumerate(names) if x.startswith(("layer", "name"))), None)
    taken, elements, sums, unused = set[str](), 0, [0] * len(columns), set[str]()
    for row in tables.records(path, header, rows):
        cells = dict(zip(names, row.cells, strict=True))
        if not any(cells[x] for x in columns):  # a heading
            continue
        unused |= {x for x, plain in _UNUSED.items() if cells.get(x, "") not in ("", plain)}
        name = (row.cells[label] if label is not None else "") or "layer"
        name = name.encode(errors="replace").decode()
        while name in taken:
            name += f"@{row.line}"
        taken.add(name)
        try:
            sizes = [tables.whole_number(x, cells[x], row.separator) for x in columns]
            if sizes == sums and re.search(r"(?i)\b(total|sum)", name):
                raise Error("it adds up the rows above it, and is no layer; remove it")
            sums = [a + b for a, b in zip(sums, sizes, strict=True)]
            if min(sizes) < 1:
                raise Error(f"{columns[sizes.index(min(sizes))]} must be 1 or more")
            node, shape, filters = _layer(name, sizes)
            if 4 * max(prod(shape), elements := elements + prod(filters)) > MAX_FILE_BYTES:
                raise Error("its input, or the weights up to it, would take over 2 GiB")
        except Error as error:
            raise Error(f"{path}, line {row.line}: {error}") from None
        graph.node.append(node)
        graph.initializer.add(name=node.input[1], dims=filters, data_type=onnx.TensorProto.FLOAT)
        graph.input.append(
            helper.make_tensor_value_info(node.input[0], onnx.TensorProto.FLOAT, shape)
        )
        graph.output.append(
            helper.make_tensor_value_info(node.output[0], onnx.TensorProto.FLOAT, None)
        )
    if not graph.node:
        raise Error(f"{path} lists no layer")
    for column in sorted(unused):
        logging.getLogger("accc").warning(
            f"the column {column!r} of {path} is not used: each layer is dense, with a batch of 1"
        )
    logging.getLogger("accc").info(f"{path} has only sizes, so its weights are made up")
    opsets = [helper.make_opsetid("", _OPSET)]
    return seeded(helper.make_model(graph, opset_imports=opsets, ir_version=_IR_VERSION), None)
