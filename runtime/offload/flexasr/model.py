"""FlexASR's instructions: accesses to its buffers and registers, and the starts of its units."""

from collections.abc import Sequence
from functools import cache

from accc.runtime.ila.control import Equal, Expression, Peek
from accc.runtime.ila.datapath import ADDRESS, ANSWER, DATA, MODE, WORD, port_instructions
from accc.runtime.ila.language import (
    Bytes,
    If,
    Ila,
    Instruction,
    Memory,
    Port,
    Require,
    Set,
    Statement,
    Write,
)
from accc.runtime.offload.flexasr import control, layout, numbers, units
from accc.runtime.offload.flexasr.layout import CONFIGURATION, GLOBAL_BUFFER, PE_SPAN, PES, Register

_PAGE = 1 << 20
_INTERRUPTS = Peek("interrupts", 0, 0, 32)
_IN_EACH_PE = {
    "weights": (layout.WEIGHTS, layout.WEIGHT_VECTORS * WORD),
    "inputs": (layout.INPUTS, layout.INPUT_VECTORS * WORD),
    "state": (layout.STATE, layout.STATE_VECTORS * WORD),
}


def _access(register: Register) -> Instruction:
    pe = (ADDRESS - GLOBAL_BUFFER) // PE_SPAN - 1
    mine = (pe >= 0) & (pe < PES) if register.in_pe else pe.eq(-1)
    decode = (ADDRESS & PE_SPAN - WORD).eq(register.offset) & mine & (MODE.eq("W") | MODE.eq("R"))
    write = Set(CONFIGURATION, register.place(pe), WORD, DATA & register.mask)
    read = Write(ANSWER, Bytes(Peek(CONFIGURATION, register.place(pe), 0, 8 * WORD), WORD))
    return Instruction(register.name, decode, program=(If(MODE.eq("W"), (write,), (read,)),))


def _start(unit: Register, program: tuple[Statement, ...]) -> Instruction:
    """A unit that is not configured ignores its start, and no interrupt comes."""
    work = If(unit["valid"], (*program, Set("interrupts", 0, 4, _INTERRUPTS + 1)))
    decode = ADDRESS.eq(layout.start_address(unit)) & MODE.eq("W")
    return Instruction(f"start {unit.name}", decode, program=(work,))


def _folded(port: Port) -> Expression:
    """A buffer sees only as many address bits as it needs, so it repeats through its page."""
    return ADDRESS - ADDRESS % _PAGE // port.size * port.size if port.size < _PAGE else ADDRESS


def _unused(ports: Sequence[Port], others: Sequence[Instruction]) -> Instruction:
    """The chip ignores a write to any other address of its own."""
    decode = MODE.eq("W")
    for page in [port.base // _PAGE for port in ports]:
        decode &= (ADDRESS // _PAGE).eq(page).eq(False)
    decode &= (ADDRESS >= GLOBAL_BUFFER) & (layout.partition(PES) > ADDRESS)
    for other in others:
        decode &= Equal(other.decode, False)
    return Instruction("write nothing", decode)


@cache
def flexasr() -> Ila:
    ports = (
        Port("large", GLOBAL_BUFFER + layout.LARGE, layout.LARGE_VECTORS * WORD),
        Port("small", GLOBAL_BUFFER + layout.SMALL, layout.SMALL_VECTORS * WORD),
        *(
            Port(name, layout.partition(pe) + offset, size, pe * size)
            for pe in range(PES)
            for name, (offset, size) in _IN_EACH_PE.items()
        ),
    )
    memories = (
        *(Memory(port.memory, port.size) for port in ports[:2]),
        *(Memory(name, PES * size) for name, (_, size) in _IN_EACH_PE.items()),
        *control.MEMORIES,
        Memory(CONFIGURATION, (1 + PES) * layout.SLOTS * WORD, control=True),
        Memory("interrupts", 4, control=True),
    )
    programs = control.control(), units.reduce(), units.norm(), units.zero_pad(), units.attention()
    controls = *map(_access, layout.REGISTERS), *map(_start, layout.UNITS, programs)
    wait = (
        Require(_INTERRUPTS > 0, "no unit has run, so no interrupt comes"),
        Set("interrupts", 0, 4, _INTERRUPTS - 1),
    )
    instructions = (
        *(each for port in ports for each in port_instructions(port, _folded(port))),
        *controls,
        _unused(ports, controls),
        Instruction("wait", MODE.eq("Q"), program=wait),
    )
    reset = tuple(
        Set(CONFIGURATION, each.place(pe), WORD, each.pack(**dict.fromkeys(each.ones, 1)))
        for each in layout.REGISTERS
        for pe in range(PES if each.in_pe else 1)
    )
    return Ila("flexasr", memories, instructions, (), numbers.FUNCTIONS, ports, reset)
