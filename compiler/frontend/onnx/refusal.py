"""Gathers everything that keeps a model from compiling, and says it once."""

import shlex
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import onnx

from accc.frontend.onnx import graph as onnx_graph
from accc.frontend.onnx.ops import IMPORTERS
from accc.runtime.errors import Error

# How many problems, nodes of an op, and tensors of a cut are spelt out.
_LISTED, _LONGEST_CUT = 3, 8
_MOST_KINDS = 20
_REASONS = {
    **dict.fromkeys(("NonMaxSuppression", "Unique"), "its result's shape depends on the data"),
    "SequenceMap": "control flow",
    "com.microsoft.nchwc": "laid out for one processor; optimise up to ORT_ENABLE_EXTENDED",
}


class RefusedModelError(Error):
    """`deciding_inputs` are the model's inputs that would have to be constants."""

    deciding_inputs: frozenset[str] = frozenset()


@dataclass
class Refusal:
    """`unsupported` has the names of the nodes of each missing op. `problems` are all others."""

    functions: onnx_graph.Functions
    unsupported: dict[str, list[str]] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)
    deciding_inputs: set[str] = field(default_factory=set)
    _scanned: set[tuple[str, str, str]] = field(default_factory=set)

    def __bool__(self) -> bool:
        return bool(self.unsupported or self.problems)

    def scan(self, node: onnx.NodeProto) -> None:
        """Note the unsupported ops of a node, of its subgraphs, and of the function it calls."""
        for kind, name in self._missing(node, onnx_graph.node_name(node)):
            self.unsupported.setdefault(kind, []).append(name)

    def _missing(self, node: onnx.NodeProto, name: str) -> Iterator[tuple[str, str]]:
        inner = [each for graph in onnx_graph.subgraphs(node) for each in graph.node]
        key, kind = onnx_graph.function_key(node), onnx_graph.kind_of(node)
        if key not in self.functions and kind not in IMPORTERS:
            yield kind, name
        elif key in self.functions and key not in self._scanned:
            self._scanned.add(key)
            inner += self.functions[key].node
        for each in inner:
            yield from self._missing(each, f"{name}/{onnx_graph.node_name(each)}")

    def lines(self) -> list[str]:
        lines = self.problems[:_LISTED]
        if self.problems[_LISTED:]:
            lines.append(f"and {len(self.problems) - _LISTED} more nodes")
        if self.unsupported:
            lines.append("unsupported ops (`accc ops` lists the supported ones):")
        for kind, names in list(self.unsupported.items())[:_MOST_KINDS]:
            why = _REASONS.get(kind) or _REASONS.get(kind.rpartition(".")[0])
            reason = f" ({why})" if why else ""
            more = f" and {len(names) - _LISTED} more" if names[_LISTED:] else ""
            lines.append(f"  {kind!r}{reason} in {', '.join(map(repr, names[:_LISTED]))}{more}")
        if others := list(self.unsupported)[_MOST_KINDS:]:
            lines.append(f"  and {len(others)} more ops")
        return lines

    def error(self, cut: Sequence[str]) -> RefusedModelError:
        """`cut` names the last tensors that can be computed."""
        lines = self.lines()
        if 0 < len(self.deciding_inputs) <= _LISTED and not self.unsupported:
            options = " ".join(
                f"--fix {shlex.quote(x)}=VALUE" for x in sorted(self.deciding_inputs)
            )
            lines.append(f"it may compile with its deciding inputs held constant: {options}")
        if cut:
            names = shlex.quote(",".join(cut[:_LONGEST_CUT]))
            what = "a part of what" if cut[_LONGEST_CUT:] else "what"
            lines.append(f"{what} comes before compiles with --outputs {names}")
        elif self.unsupported:
            lines.append("export the model without them; --outputs has nothing to keep before them")
        error = RefusedModelError("\n".join(lines))
        error.deciding_inputs = frozenset(self.deciding_inputs)
        return error
