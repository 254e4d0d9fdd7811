"""Imports ops on tensors whose length is known only at run time, but has a bound.

Such are a decoder's cache, and the elements that a mask selects. They are computed at their
greatest length, and the padding is kept out of every result.
"""

from collections.abc import Sequence

from accc.dialects.nn.builder import NnBuilder
from accc.frontend.onnx.ops.entries import Entry
from accc.frontend.onnx.ops.lengths import Ragged, Varying
from accc.frontend.onnx.ops.node import Importer, Node, Results
from accc.frontend.onnx.ragged import along, sizes
from accc.frontend.onnx.ragged.across import across
from accc.runtime.errors import Error

# These hand their operands on to other nodes, or see to the lengths themselves.
_AWARE = (
    "Identity",
    "Attention",
    "RotaryEmbedding",
    *(f"com.microsoft.{x}Attention" for x in ("MultiHead", "GroupQuery")),
)


def applies(operands: Sequence[Entry | None]) -> bool:
    return any(isinstance(x, Ragged | Varying) for x in operands)


def imported(importer: Importer, b: NnBuilder, node: Node) -> Entry | Results:
    """What `importer` would give at each length."""
    if len({x.count for x in node.operands if isinstance(x, Ragged | Varying)}) > 1:
        raise Error("its inputs have lengths that vary apart from each other")
    if node.op_type not in _AWARE and (result := sizes.imported(importer, b, node)) is not None:
        return result
    node.operands = [x.at_run_time(b) if isinstance(x, Varying) else x for x in node.operands]
    if node.op_type in _AWARE or not applies(node.operands):
        return importer(b, node)
    results = along.selected(b, node) or across(importer, b, node)
    if results := results or along.imported(importer, b, node):
        return results
    raise Error("it works along an axis whose length varies, in a way that is not supported")
