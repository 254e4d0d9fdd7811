"""Targets of the `npu` family, where each node has formats of its own."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from xdsl.ir import SSAValue

from accc.dialects import nn, program
from accc.dialects.attributes import format_of
from accc.passes.nn.quantize.activations import (
    choose_formats,
    fitted,
    moved_operands,
    names_of,
    never_negative,
    scale_groups,
    without_mask,
)
from accc.passes.nn.quantize.constants import channel_axis, weight_format
from accc.runtime.formats import FLOATS, Array
from accc.runtime.numbers import Fixed, Scaled
from accc.runtime.numbers.integers import MOST_BITS
from accc.runtime.numbers.spec import Spec
from accc.targets.distribution import Distribution
from accc.targets.numerics import AUTO, NodeFormats
from accc.tools.diagnosis.design import WIDTHS, Choice, Design, Knob, Proposal
from accc.tools.diagnosis.emulation import Formats, Graph, Site, Stored, Trial
from accc.tools.diagnosis.ranking import Feeds


class NpuDesign(Design):
    """`graph` is fused as the compiler fused it, so that the report's numbers name its tensors."""

    def __init__(
        self,
        graph: Graph,
        seen: Mapping[SSAValue, Distribution],
        layers: Sequence[Mapping[str, Any]],
        settings: Mapping[str, Any],
    ) -> None:
        super().__init__(graph, seen)
        self._names = names_of(graph.module)
        self._groups = {x: group for group in scale_groups(graph.module) for x in group}
        self._unsigned = never_negative(graph.module, graph.weights)
        self._bound: dict[tuple[Site, Spec], Stored] = {}
        self._family = "fixed" if settings["format"].startswith("fixed") else "int"
        self._outputs = [self._site(x, "output") for x in self._groups if self._is_rounded(x)]
        sums = [
            op
            for op in graph.ops
            if isinstance(op, nn.AccumulatingOp)
            and program.HOST not in op.attributes
            and format_of(op.operands[0]) in FLOATS
            and op.plain_attributes.get("function", "add") == "add"
        ]
        self._sums = [self._site(op.result, "accumulator") for op in sums]
        self._weights = [
            self._site(op.result, "weights", i)
            for op in sums
            for i, x in enumerate(op.main_operands)
            if x in graph.constants
        ]
        numbered = {x["formats"]["tensor"]: x["formats"] for x in layers if "formats" in x}
        self._read({x: numbered.get(i, {}) for i, x in enumerate(self._names)}, settings["format"])

    def _site(self, x: SSAValue, role: str, operand: int | None = None) -> Site:
        return Site(next(iter(self._names[x]), ""), role, x, operand)

    def _is_rounded(self, x: SSAValue) -> bool:
        """Whether the accelerator computes `x`, or takes it from the host."""

        def on_chip(op: object) -> bool:
            return isinstance(op, nn.TensorOp) and program.HOST not in op.attributes

        if isinstance(x.owner, nn.TensorOp) and on_chip(x.owner):
            return not moved_operands(x.owner)
        users = [use.operation for y in self._groups[x] for use in y.uses]
        return any(on_chip(op) and not isinstance(op, nn.ReshapeOp) for op in users)

    def _read(self, notes: Mapping[SSAValue, Mapping[str, str]], default: str) -> None:
        stored = {}
        for site in self._outputs:
            texts = [notes[x]["output"] for x in self._groups[site.result] if "output" in notes[x]]
            stored[site] = self.bind(site, Spec.parse(next(iter(texts), default)))
        for site in self._weights:
            stored[site] = self.bind(site, Spec.parse(notes[site.result].get("weights", default)))
        asked = {site: notes[site.result].get("accumulator", "") for site in self._sums}
        bits = {site: int(text[3:]) for site, text in asked.items() if text.startswith("int")}
        stored |= self._accumulators(stored, bits)
        self.current = {site: x for site, x in stored.items() if x.text != "float32"}

    def _accumulators(self, formats: Formats, bits: Mapping[Site, int]) -> dict[Site, Stored]:
        """Integer sums count in the product of their operands' steps."""
        by_tensor = {
            x: stored
            for site, stored in formats.items()
            if site.role == "output"
            for x in self._groups[site.result]
        }
        by_operand = {(site.result, site.operand): stored for site, stored in formats.items()}
        found = {}
        for site, width in bits.items():
            op = site.result.owner
            assert isinstance(op, nn.AccumulatingOp)
            operands = [
                (by_tensor.get(x) or by_operand[site.result, i]).format
                for i, x in enumerate(op.main_operands)
            ]
            integers = [format for format in operands if isinstance(format, Fixed | Scaled)]
            if len(integers) < len(operands):  # such as a norm's, which are floats
                continue
            step: Any = 1.0
            for format in integers:
                step = step * (2.0**-format.fraction if isinstance(format, Fixed) else format.scale)
            if isinstance(op, nn.ConvOp) and np.ndim(step):
                step = step.swapaxes(0, 1)
            found[site] = Stored(
                f"int{width}", Scaled(min(width, MOST_BITS), step, overflow="wrap")
            )
        return found

    def values_of(self, site: Site) -> Distribution:
        if site.operand is not None:
            return super().values_of(site)
        return without_mask(self._seen[site.result], self._groups[site.result])

    def knobs(self) -> list[Knob]:
        """A formats file knows a tensor by its node, so the tensors of one node share a width."""
        options = [Spec(self._family, bits) for bits in WIDTHS]
        shared: dict[tuple[str, str], list[Site]] = defaultdict(list)
        for site in self._weights:
            shared[site.layer, "weights"].append(site)
        first: dict[SSAValue, str] = {}
        for site in self._outputs:
            name = first.setdefault(self._groups[site.result][0], site.layer)
            shared[name, "activations"].append(site)
        return [Knob(role, sites, options) for (_, role), sites in shared.items()]

    def bind(self, site: Site, spec: Spec) -> Stored:
        if (site, spec) not in self._bound:
            if site.operand is not None:
                op = site.result.owner
                assert isinstance(op, nn.TensorOp)
                w = self.graph.constants[site.tensor]
                chosen = weight_format(spec, w, channel_axis(op, site.operand))
                text = str(chosen.spec if chosen.multipliers is None else spec)
                self._bound[site, spec] = Stored(text, chosen.format())
            else:
                group, whole = self._groups[site.result], spec
                if spec.is_open:
                    whole = fitted(spec, group, self._seen, self._unsigned.issuperset(group))
                self._bound[site, spec] = Stored(str(whole), whole.format())
        return self._bound[site, spec]

    def _by_node(self, choice: Choice) -> dict[str, dict[str, str]]:
        nodes: dict[str, dict[str, str]] = defaultdict(dict)
        for knob, spec in sorted(choice.items(), key=lambda item: item[1].bits):  # the widest wins
            for site in knob.sites:
                if self._names[site.result]:
                    nodes[site.layer][knob.name] = str(spec)
        order = dict.fromkeys(name for names in self._names.values() for name in names)
        return {name: nodes[name] for name in order if name in nodes}

    def _defaults(self) -> dict[str, str]:
        stored = f"{self._family}8"
        return {"weights": stored, "activations": stored, "accumulator": AUTO}

    def formats(self, choice: Choice) -> Formats:
        """What a compile would make of the choice."""
        file = NodeFormats(self._defaults(), self._by_node(choice))
        specs = choose_formats(self.graph.module, self.graph.weights, file, lambda: self._seen)
        formats = {site: self.bind(site, specs[site.result]) for site in self._outputs}
        for site in self._weights:
            text = file.given(self._names[site.result], "weights") or file.default["weights"]
            formats[site] = self.bind(site, Spec.parse(text))
        return formats

    def propose(self, choice: Choice, feeds: Feeds) -> Proposal:
        nodes, formats = self._by_node(choice), self.formats(choice)
        # Scales go into the file wherever a name means one tensor, so that it needs no data.
        named: dict[str, set[SSAValue]] = defaultdict(set)
        for x, group in self._groups.items():
            scaled = (name for name in self._names[x] if "activations" in nodes.get(name, ()))
            named[next(scaled, "")].add(group[0])
        for site in self._outputs:
            if site.layer in nodes and len(named[site.layer]) == 1:
                nodes[site.layer]["activations"] = formats[site].text
        for name, bits in self._sum_bits(formats, feeds).items():
            if name in nodes:
                nodes[name]["accumulator"] = f"int{bits if bits <= 32 else 64}"
        file = NodeFormats(self._defaults(), nodes)
        return Proposal(nodes, {"formats": file.entries()}, file)

    def _sum_bits(self, formats: Formats, feeds: Feeds) -> dict[str, int]:
        """For each node, the bits of the largest sum that was seen, a sign, and two to spare."""
        sums = self._accumulators(formats, dict.fromkeys(self._sums, MOST_BITS))
        peaks: dict[str, float] = defaultdict(lambda: 64.0)

        def watch(site: Site, x: Array) -> None:
            if site in sums and isinstance(format := sums[site].format, Scaled):
                peak = np.nan_to_num(np.abs(x / format.scale)).max()
                peaks[site.layer] = max(peaks[site.layer], float(peak))

        trial = Trial(self.graph, {**formats, **sums})
        for feed in feeds:
            trial.run(feed, watch=watch)
        floats = {name for x in self._sums if x not in sums for name in self._names[x.result]}
        return {x: math.frexp(peak)[1] + 3 for x, peak in peaks.items() if x not in floats}
