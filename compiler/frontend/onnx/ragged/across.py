"""Any op that treats the entries of a ragged axis apart, and alike, is imported as it is.

The proof that samples of a batch are independent decides that, and finds the result's axis.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from xdsl.ir import SSAValue

from accc.dialects.nn.builder import NnBuilder, shape
from accc.dialects.nn.samples import BatchDim, MixesSamples, Samples
from accc.frontend.onnx.ops.entries import Entry
from accc.frontend.onnx.ops.lengths import Ragged
from accc.frontend.onnx.ops.node import Importer, Node, Results

# The operands whose elements these ops only pass on.
_PASSED = {
    **dict.fromkeys(("Cast", "CastLike", "Dropout", "Expand", "Tile", "Transpose"), slice(1)),
    **dict.fromkeys(("Reshape", "Flatten", "Squeeze", "Unsqueeze"), slice(1)),
    "Where": slice(1, 3),
    "Concat": slice(None),
}
_GATHERS = ("Gather", "GatherElements", "GatherND")


def plainly(importer: Importer, b: NnBuilder, node: Node, operands: Results) -> Results:
    """The node's results for other operands."""
    own, node.operands = node.operands, list(operands)
    try:
        given = importer(b, node)
    finally:
        node.operands = own
    return given if isinstance(given, Sequence) else [given]


def across(importer: Importer, b: NnBuilder, node: Node) -> Results | None:
    ragged = [x for x in node.operands if isinstance(x, Ragged)]
    first, gapped = ragged[0], any(x.gapped for x in ragged)
    if first.size < 2 or not all(np.array_equal(x.lengths, first.lengths) for x in ragged):
        return None
    operands, dims = list(node.operands), dict[SSAValue, BatchDim]()
    for i, x in enumerate(operands):
        if isinstance(x, Ragged):
            first = x = x.laid_out(b, gapped)
            indexes = i == 1 and node.op_type in _GATHERS  # its padding must not be out of range
            operands[i] = held = b.materialise(x.padded_with(b, 0) if indexes else x.value)
            dims[held] = BatchDim(x.axis)
    with b.recording() as emitted:
        results = plainly(importer, b, node, operands)
    try:
        dims = Samples(emitted, b.weights, dims).dims
    except MixesSamples:
        return None
    passed = node.operands[_PASSED.get(node.op_type, slice(0))]
    zeros = bool(passed) and all(_is_zero(x, gapped) for x in passed)
    found: list[Entry | None] = []
    for i, result in enumerate(results):
        dim = dims.get(result) if isinstance(result, SSAValue) else None
        if result is first.value:  # as after a cast to its own format
            found.append(first)
        elif dim and isinstance(result, SSAValue) and shape(result)[dim.axis] == first.size:
            kept = first.coordinates if node.op_type == "Transpose" else ()
            found.append(replace(first.holding(result, dim.axis, zeros), coordinates=kept))
        elif node.wants(i):
            return None
        else:
            found.append(None)
    return found


def _is_zero(x: Entry | None, gapped: bool) -> bool:
    """Whether an operand is 0 in the padding."""
    if isinstance(x, Ragged):
        return x.zeros and x.gapped == gapped
    return isinstance(x, np.ndarray) and not x.any()
