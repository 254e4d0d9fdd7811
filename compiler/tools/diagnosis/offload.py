"""VTA, FlexASR, HLSCNN and other accelerators whose layers all share the hardware's formats."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from xdsl.ir import SSAValue

from accc.dialects import nn, program
from accc.dialects.attributes import format_of
from accc.passes.nn.quantize.activations import moved_operands
from accc.runtime.formats import FLOATS, Array
from accc.runtime.numbers import AdaptivFloat
from accc.runtime.numbers.spec import Spec
from accc.targets.distribution import Distribution
from accc.tools.diagnosis.design import WIDTHS, Choice, Design, Knob, Proposal
from accc.tools.diagnosis.emulation import Formats, Graph, Site, Stored
from accc.tools.diagnosis.ranking import Feeds

_PRODUCTS = ("conv", "matmul", "lstm")
_SETTING = {"input": "activations", "output": "activations", "weights": "weights"}
_MOST_SUM_BITS = 32
# Binary points are tried from the one that covers every value to this many places further.
_POINTS = 5


class _OnChip(AdaptivFloat):
    def encode(self, x: Array) -> Array:
        return self.encode_hardware(x)


def _is_sum(op: nn.TensorOp) -> bool:
    return isinstance(op, nn.ReduceOp) and op.function.data == "add" and op.epilogue is None


class OffloadDesign(Design):
    """Where the target has formats as settings, the search changes those.

    Otherwise its widths are fixed, and the search can only say how narrow they might have been.
    """

    def __init__(
        self,
        graph: Graph,
        seen: Mapping[SSAValue, Distribution],
        layers: Sequence[Mapping[str, Any]],
        settings: Mapping[str, Any],
    ) -> None:
        super().__init__(graph, seen)
        self._specs: dict[Site, Spec] = {}
        self._settable: set[Site] = set()
        places = set()
        for layer in (layer for layer in layers if layer.get("formats")):
            for site, text in self._sites(layer):
                if (place := (site.result, site.role, site.operand)) not in places:
                    places.add(place)
                    self._specs[site] = Spec.parse(text)
                    if "block" in layer["formats"] and "activations" in settings:
                        self._settable.add(site)
        self.current = {site: self.bind(site, spec) for site, spec in self._specs.items()}

    def _sites(self, layer: Mapping[str, Any]) -> Iterator[tuple[Site, str]]:
        formats, nodes = layer["formats"], set(layer["nodes"])
        ops = [op for op in self.graph.ops if not nodes.isdisjoint(program.node_names(op))]
        ops = [op for op in ops if format_of(op.result) in FLOATS and op.kind != "reshape"]
        products = [op for op in ops if op.kind in _PRODUCTS]
        computing = [
            op for op in ops if isinstance(op, nn.AccumulatingOp) or not moved_operands(op)
        ]
        for op in products or computing[:1]:
            name = program.node_names(op)[0]
            for i, x in enumerate(op.operands[: {"lstm": 3}.get(op.kind, 2 if products else 1)]):
                constant = x in self.graph.constants
                second = i > 0 and op.operands[0] not in self.graph.constants
                if (role := "weights" if constant or second else "input") in formats:
                    yield Site(name, role, op.result, i), formats[role]
            if "block" in formats and isinstance(op, nn.ConvOp):
                block = formats["block"] if op.groups.data == 1 else 0
                for role in ("accumulator", "output") if block else ("output",):
                    if role in formats:
                        yield Site(name, role, op.result, block=block), formats[role]
            elif layer["device"] == "flexasr" and _is_sum(op):  # it averages pairs
                yield Site(name, "output", op.result, block=2), formats["output"]
            elif "output" in formats and op is (products or computing[:1])[-1]:
                yield Site(name, "output", computing[-1].result), formats["output"]

    def bind(self, site: Site, spec: Spec) -> Stored:
        """An open format keeps the compiled range, unless that is far from the values' own."""
        if spec.is_open:
            largest, own = self.values_of(site).largest, self._specs[site]
            compiled = own.largest if own.family == spec.family else 0
            spec = spec.covering(compiled if largest / 2 < compiled < largest * 2 else largest)
        format = spec.format()
        if isinstance(format, AdaptivFloat) and site.role == "output":
            format = _OnChip(format.bias, format.bits)
        return Stored(str(spec), format)

    def values_of(self, site: Site) -> Distribution:
        op = site.result.owner
        means = site.block and isinstance(op, nn.ReduceOp)
        return super().values_of(replace(site, operand=0) if means else site)

    def knobs(self) -> list[Knob]:
        shared: dict[tuple[str, str], list[Site]] = defaultdict(list)
        for site, spec in self._specs.items():
            changes = site in self._settable if self._settable else not spec.is_float
            if changes and site.role in _SETTING:
                shared[_SETTING[site.role], spec.family].append(site)
        return [Knob(name, sites, self._options(sites)) for (name, _), sites in shared.items()]

    def _options(self, sites: Sequence[Site]) -> list[Spec]:
        own = self._specs[sites[0]]
        if not self._settable:
            least = 5 if own.family == "adaptivfloat" else 2
            return [replace(own, bits=bits, parameter=None) for bits in WIDTHS if bits >= least]
        largest = max(self.values_of(site).largest for site in sites)
        covering = [Spec("fixed", bits).covering(largest) for bits in WIDTHS]
        return [
            replace(spec, parameter=(spec.parameter or 0) + shift)
            for spec in covering
            for shift in range(_POINTS)
        ]

    def formats(self, choice: Choice) -> Formats:
        """An accumulator that can be set is made wide enough to lose nothing."""
        kept = {site: x for site, x in self.current.items() if site not in self._settable}
        return {**kept, **super().formats(choice)}

    def propose(self, choice: Choice, feeds: Feeds) -> Proposal:
        specs = {knob.name: spec for knob, spec in choice.items()}
        if not self._settable:
            texts: dict[str, list[str]] = defaultdict(list)
            for knob, spec in choice.items():
                texts[knob.name].append(str(spec))
            return Proposal({name: " and ".join(parts) for name, parts in texts.items()})
        activations = specs["activations"]
        whole = activations.bits - int(activations.parameter or 0)
        exact = int(sum(spec.parameter or 0 for spec in specs.values()))
        bits = max(min(whole + 1 + exact, _MOST_SUM_BITS), activations.bits)
        specs["accumulator"] = Spec("fixed", bits, bits - whole - 1, "floor")
        settings = {name: str(spec) for name, spec in specs.items()}
        return Proposal(settings, settings)
