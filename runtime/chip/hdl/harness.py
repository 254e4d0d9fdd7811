"""Stands in for the system around the chip, so that it can be placed and timed by itself."""

from amaranth import Cat, ClockSignal, Instance, Module, Signal
from amaranth.lib.wiring import Component, In, Out, Signature


class Harness(Component):
    """One shift register drives all inputs of the `module`, and takes in all its outputs but the
    trace. So no logic is left out, the paths at its ports are timed, and it needs only a few pins.
    """

    def __init__(self, signature: Signature, module: str) -> None:
        self._members, self._module = signature.members, module
        super().__init__({"first": In(1), "last": Out(1)})

    def elaborate(self, platform: object) -> Module:
        m, ports = Module(), {"i_rst": Signal()}
        for name, member in self._members.items():
            if not name.startswith("trace_"):
                ports[f"{'i' if member.flow == In else 'o'}_{name}"] = Signal(member.shape)
        m.submodules.chip = Instance(self._module, i_clk=ClockSignal(), **ports)
        inputs, outputs = (Cat(x for key, x in ports.items() if key[0] == way) for way in "io")
        state = Signal(max(len(inputs), len(outputs)), reset_less=True)
        m.d.sync += state.eq(Cat(self.first, state) ^ outputs)
        m.d.comb += [inputs.eq(state), self.last.eq(state[-1])]
        return m
