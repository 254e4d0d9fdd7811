"""The fields of a command that depend on the machine. What it cannot run is refused here."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from xdsl.ir import SSAValue

from accc.backends.npu.addresses import Dram
from accc.backends.npu.stream import StreamBuilder
from accc.dialects import accel, program
from accc.dialects import looptree as lt
from accc.runtime.errors import Error
from accc.runtime.npu import mapping
from accc.runtime.npu.hardware import (
    ARRAY,
    CHIP,
    CORE,
    DRAIN,
    FETCH,
    FLASH,
    LOAD,
    OPERANDS,
    STORE,
    Hardware,
)
from accc.scheduling.shoehorn.mappings import check_mapping
from accc.targets.npu.tiles import leaf_of, level_of, operand_of


def _is_on_chip(value: SSAValue) -> bool:
    if isinstance(value.type, lt.TileType):
        return accel.is_on_chip(value)
    return accel.resident_address(value) is not None


def _is_summed(tile: SSAValue) -> bool:
    """Whether products gather in a tile."""
    return any(
        op.target is tile and op.unit in (ARRAY, DRAIN)
        for op in (use.operation for use in tile.uses)
        if isinstance(op, accel.DmaOp | accel.InvokeOp)
    )


@dataclass(frozen=True)
class Machine:
    """Where things lie in DRAM and on chip, and the stream that is written."""

    dram: Dram
    hardware: Hardware
    stream: StreamBuilder

    def notes(self, ports: Mapping[str, SSAValue]) -> dict[str, Any]:
        """The level and the operand to which each port's accesses count."""
        levels = {f"{port}.level": level_of(x) for port, x in ports.items() if _is_on_chip(x)}
        return levels | {f"{port}.operand": operand_of(x) for port, x in ports.items()}

    def transfer(self, op: accel.CommandOp, source: SSAValue, target: SSAValue) -> dict[str, Any]:
        ends = [self.hardware.level(level_of(x)) for x in (source, target)]
        name, unit = ("load", LOAD) if _is_on_chip(target) else ("store", STORE)
        if _is_on_chip(source) and _is_on_chip(target):
            name, (outer, inner) = "move", map(self.hardware.levels.index, ends)
            if any(level.per == CORE for level in ends):
                unit = FETCH if outer <= inner else DRAIN
        elif any(level.per == CORE for level in ends):
            raise Error(
                f"in {program.describe(op)}: the level of a core does not reach DRAM; pass the "
                "tile through the scratchpad"
            )
        elif self.dram.is_in_flash(source):
            name, unit = "load_flash", FLASH
        if op.unit != unit:
            advice = "remove `on`" if unit in (LOAD, STORE) else f"write `on {unit}`"
            raise Error(f"in {program.describe(op)}: this transfer is the unit {unit}'s; {advice}")
        return {"op": name} | ({} if unit in (LOAD, STORE) else {"unit": unit})

    def instruction(self, op: accel.InvokeOp, dims: Sequence[str]) -> dict[str, Any]:
        hardware, kind = self.hardware, op.instruction.data
        fields = self.notes({"out": op.target} | {f"in{i}": x for i, x in enumerate(op.inputs)})
        if hardware.inline_epilogue and kind == "vector" and any(map(_is_summed, op.inputs[:1])):
            fields["inline"] = True
        try:
            for tile, role in zip(op.operands, OPERANDS, strict=True) if kind == "mac" else ():
                own = [x.name for x in hardware.levels_per(CORE) if role in x.holds]
                level = hardware.level(level_of(tile))
                if level.name != own[-1] if own else level.per != CHIP:
                    where = own[-1] if own else "a memory of the chip"
                    raise mapping.MappingError(
                        f"the array takes its {role} from {where}, not {level.name}"
                    )
            if kind == "mac" and hardware.is_mapped != (op.mapping is not None):
                raise mapping.MappingError(
                    f"a mac has {'a' if hardware.is_mapped else 'no'} mapping here"
                )
            if op.mapping is not None:
                parsed = mapping.Mapping.parse(op.mapping.data)
                check_mapping(leaf_of(op, hardware), parsed, hardware, in_pes=True)
                fields |= {"mapping": str(parsed), "dims": list(dims)}
        except mapping.MappingError as error:
            raise Error(f"in {program.describe(op)}: {error}") from None
        return fields
