"""Says what is wrong with a mapping that a user pinned or edited."""

from collections import Counter
from collections.abc import Iterator
from math import prod

from accc.runtime.errors import suggestion
from accc.runtime.npu.hardware import AXES, CHIP, OPERANDS, OUTPUTS, PE, SCRATCHPAD, Hardware
from accc.runtime.npu.mapping import Keep, Loop, Mapping, MappingError
from accc.scheduling.shoehorn.cost import untiled_dims
from accc.scheduling.shoehorn.dataflows import choices
from accc.scheduling.shoehorn.leaves import Leaf


def check_mapping(leaf: Leaf, mapping: Mapping, hardware: Hardware, in_pes: bool = False) -> None:
    """Raises MappingError. The mapping of an instruction names only the levels `in_pes`."""
    for problem in _problems(leaf, mapping, hardware, in_pes):
        raise MappingError(problem)


def _problems(leaf: Leaf, mapping: Mapping, hardware: Hardware, in_pes: bool) -> Iterator[str]:
    nodes = *(mapping.outer or ()), *mapping.nodes
    for loop in (x for x in nodes if isinstance(x, Loop) and x.dim not in leaf.extents):
        yield f"the mapping has a loop over {loop.dim}; the dimensions are {' '.join(leaf.extents)}"
    for node in mapping.outer or ():
        if isinstance(node, Keep):
            shared = [x.name for x in hardware.levels_per(CHIP) if node.operand in x.holds]
            if node.level not in (*shared, SCRATCHPAD):
                yield f"before the |, the {node.operand} lie in {shared[-1]}, not in {node.level}"
        elif in_pes or node.dim in untiled_dims(leaf.extents, leaf.factors):
            yield f"the scratchpad's tiles cannot cut {node.dim} here; move {node} after the |"
    levels = {x.name: x for x in hardware.levels if x.per == PE or not (in_pes or x.per == CHIP)}
    keeps = [x for x in mapping.nodes if isinstance(x, Keep)]
    for keep in (x for x in keeps if x.level not in levels):
        advice = suggestion(keep.level, levels) if levels else "remove it"
        yield f"the mapping cannot keep a tile in {keep.level}; {advice}"
    for operand in OPERANDS:
        wanted = [Keep(name, operand) for name, x in levels.items() if operand in x.holds]
        if [x for x in keeps if x.operand == operand] != wanted:
            listed = " and then ".join(map(str, wanted)) or f"no level for the {operand}"
            yield f"the mapping must name {listed}, as the target's levels hold them"
    inner = [levels[keep.level].per == PE for keep in keeps]
    if inner != sorted(inner):
        yield (
            f"the mapping has {keeps[inner.index(True)]} outside a level of the core; move it "
            "inside them all"
        )
    if mapping.spatial and not hardware.is_mapped:
        yield (
            f"the dataflow {hardware.dataflow} lays out every product by itself; remove "
            f"{mapping.spatial[0]}, or use --set dataflow=any"
        )
    if mapping.outer is None and not hardware.needs_mapping:
        yield "the machine has nothing below its scratchpad; end the loops over its tiles with a |"
    allowed = choices(leaf.product, hardware.dataflow, OUTPUTS in hardware.multicast)
    for i, (axis, size) in enumerate(zip(AXES, hardware.shape, strict=True)):
        loops = [x for x in mapping.spatial if x.axis == axis]
        if (lanes := prod(x.trips for x in loops)) > size:
            yield f"the mapping spreads {lanes} lanes over the array's {size} {axis}; use fewer"
        for loop in (x for x in loops if x.dim not in allowed[i].allowed):
            yield (
                f"the array's {axis} cannot take {loop.dim}, but only "
                f"{' '.join(allowed[i].allowed) or 'nothing'}; change `dataflow` or `multicast`"
            )
    taken: Counter[str] = Counter()
    for keep, room in leaf.rooms(mapping, hardware).items():
        taken[keep.level] += room
    for name, room in taken.items():
        if room > levels[name].size:
            yield (
                f"the mapping keeps {room} bytes in the level {name}, which has "
                f"{levels[name].size}; use smaller tiles, or --set levels.{name}.size={room}"
            )
