"""Turns a descriptor into a command of the chip, and says how long the hardware takes for it.

In a cycle, a port reaches only neighbouring bytes. So a loop fills the array's rows, its columns or
the vector lanes only if it walks its operands element by element. Any layout runs, but one without
such a loop uses a single row, column or lane.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from accc.runtime.formats import Array, width
from accc.runtime.integers import ceil_div
from accc.runtime.npu.hardware import (
    ARRAY,
    SUM_LATENCY,
    VECTOR,
    VECTOR_LATENCY,
    Hardware,
)
from accc.runtime.npu.isa import encoding
from accc.runtime.npu.isa.loops import Loop, Nest, Walk, iterations
from accc.runtime.npu.isa.requantisation import (
    Requantisation,
    Unsupported,
    check_formats,
    requantisation,
)
from accc.runtime.npu.model import unit_of
from accc.runtime.scalar import Body

# The stages of the pipelines, beyond the array's rows and columns, and beyond DRAM's latency.
_ARRAY_STAGES, _TRANSFER_STAGES = 8, {"load": 7, "store": 11, "move": 12}

Fields = Mapping[str, Any]
Path = tuple[str | int, ...]


@dataclass(frozen=True)
class Lowered:
    """The `fields` of a command, without its waits and addresses.

    `places` has, for each counter that is an address, its path among the fields, its port, and what
    to add to the port's address. A transfer's `runs` start at these bytes from its far address.
    A product reads weights in `weight_share` of its cycles.
    """

    fields: Fields
    places: Sequence[tuple[Path, str, int]]
    reach: int
    cycles: int
    runs: Array | None = None
    weight_share: float = 0

    def duration(self, hardware: Hardware, far: Array) -> Any:
        """The cycles from start to end, by the address of the port of the first place."""
        if self.runs is None:
            return self.cycles + hardware.issue_cycles
        bus = hardware.burst
        counts = np.bincount(self.runs % bus, minlength=bus)
        heads = np.add.outer(np.arange(bus), np.arange(bus)) % bus
        beats = (ceil_div(heads + self.fields["length"], bus) @ counts)[far % bus]
        if self.fields["move"]:
            return self.cycles + hardware.issue_cycles + beats
        return self.cycles + hardware.transfers_alone(1, beats)


def lower(fields: Fields, hardware: Hardware) -> Lowered:
    op = fields["op"]
    if op == "mask" or "records" in fields:
        raise Unsupported(f"has no {op}")
    if unit_of(op) == ARRAY:
        return _product(fields, hardware)
    return _vector(fields, hardware) if unit_of(op) == VECTOR else _transfer(fields)


def _transfer(fields: Fields) -> Lowered:
    far, near = ("out", "in0") if fields["op"] == "store" else ("in0", "out")
    walk, size = Walk(fields, ["out", "in0"]), width(fields["out.format"])
    run = walk.take(lambda loop: loop[far] == loop[near] == size)
    loops = sorted(walk.loops, key=lambda loop: abs(loop[near]))
    nest, starts = Nest(loops, encoding.TRANSFER_LOOPS), np.zeros(1, np.int64)
    for loop in loops:
        starts = np.add.outer(np.arange(loop.count) * loop[far], starts).ravel()
    moves = fields["op"] == "move"
    command = {"last": nest.last, "far": nest.counter(far), "near": nest.counter(near)}
    command |= {"length": run.count * size, "move": moves}  # type: ignore[dict-item]
    places = [(("far",), far, 0), (("near",), near, 0)]
    return Lowered(command, places, nest.reach(()), _TRANSFER_STAGES[fields["op"]], starts)


def check_product(first: str, second: str, sums: str) -> None:
    if not {first, second} <= {"int8", "uint8"} or sums != "int32":
        raise Unsupported(f"sums products of 8 bits in int32, not {first} by {second} in {sums}")


def _product(fields: Fields, hardware: Hardware) -> Lowered:
    check_product(*(fields[f"{port}.format"] for port in ("in0", "in1", "out")))
    walk = Walk(fields, ["out", "in0", "in1"])
    if any(guard.port == "in1" for guard in walk.guards):
        raise Unsupported("does not pad a product's second factor")

    def unguarded(loop: Loop) -> bool:
        return not any(loop[guard.name] for guard in walk.guards)

    def across(stride: int) -> Loop:
        return walk.take(
            lambda x: (x["in0"], x["in1"], x["out"]) == (stride, 1, 4) and unguarded(x)
        )

    rows, columns, wide = hardware.rows, hardware.columns, across(0)
    groups = across(1) if wide.count == 1 else Loop(1, {})
    if diagonal := groups.count > 1:  # each channel has a row and a column to itself
        rows = columns = min(rows, columns)
        deep = wide = groups
        cut = [down := (blocks := groups.in_blocks(rows))]
    else:
        deep = walk.take(lambda x: x.reduced and x["in0"] == 1 and unguarded(x))
        cut = [down := deep.in_blocks(rows), blocks := wide.in_blocks(columns)]
    streamed = [x for x in walk.loops if not (x.reduced or x["in1"])]
    others = [x for x in walk.loops if x.reduced or x["in1"]] + cut
    nest = Nest(streamed + others, encoding.ARRAY_LOOPS)
    signed = [fields[f"{port}.format"] == "int8" for port in ("in0", "in1")]
    command = {
        "last": nest.last,
        "inputs": nest.counter("in0", signed=signed[0], fill=int(fields["in0.fill"])),
        "weights": nest.counter("in1", signed=signed[1], pitch=0 if diagonal else deep["in1"]),
        "sums": nest.counter("out"),
        "guards": nest.guards(walk.guards, encoding.ARRAY_GUARDS),
        "rows": nest.width(deep, down, rows),
        "columns": nest.width(wide, blocks, columns),
        "streamed": nest.mask(streamed),
        "reduced": nest.mask([x for x in others if x.reduced]),
        "diagonal": diagonal,
        "overwrites": fields["op"] == "first_mac",
        "initial": int(fields.get("value", 0)),
    }
    names = {"inputs": "in0", "weights": "in1", "sums": "out"}
    places = [((name,), port, walk.offsets[port]) for name, port in names.items()]
    period = max(iterations(streamed), hardware.rows, SUM_LATENCY)
    cycles = iterations(others) * period + hardware.rows + hardware.columns + _ARRAY_STAGES
    share = deep.count / down.count / period
    return Lowered(command, places, nest.reach(walk.guards), cycles, weight_share=share)


@dataclass(frozen=True)
class _Operand:
    """What the vector unit reads in one cycle."""

    port: str
    multiplier: int = 1
    is_scale: bool = False
    scaled: bool = False


def _arithmetic(fields: Fields) -> tuple[Requantisation, list[_Operand]]:
    op, limits = fields["op"], np.iinfo(np.int32)
    if op == "vector":
        form = requantisation(Body.from_json(fields["program"]))
        operands = [_Operand(f"in{form.scale}", 0, is_scale=True)] * (form.scale is not None)
        operands += [_Operand(f"in{x[0]}", n, scaled=bool(x[1:])) for x, n in form.terms.items()]
        return form, operands or [_Operand("out", 0)]
    check_formats([x for key, x in fields.items() if key.endswith(".format")])
    if (function := fields.get("function", "add")) not in encoding.FUNCTIONS:
        raise Unsupported(f"cannot reduce by {function}")
    form = Requantisation(
        {}, int(fields.get("value", 0)), 0, False, limits.min, limits.max, function
    )
    if op == "reduce":
        start = {"max": limits.min, "min": limits.max}.get(function, 0)
        return replace(form, constant=start), [_Operand("out"), _Operand("in0")]
    return form, [_Operand("out", 0) if op == "fill" else _Operand("in0")]


def _held(operands: Sequence[_Operand], loops: Sequence[Loop], walk: Walk) -> list[_Operand]:
    """The operands that these loops do not move. Their share of the sum is kept meanwhile."""

    def rests(x: _Operand) -> bool:
        counters = [x.port, *(guard.name for guard in walk.guards if guard.port == x.port)]
        return not any(loop[name] for loop in loops for name in counters)

    moving_scale = any(x.is_scale and not rests(x) for x in operands)
    held = [x for x in operands if rests(x) and not (x.scaled and moving_scale)]
    return held[: len(operands) - 1]


def _vector(fields: Fields, hardware: Hardware) -> Lowered:
    form, operands = _arithmetic(fields)
    ports = list(dict.fromkeys(["out", *(x.port for x in operands)]))
    sizes = {port: width(fields[f"{port}.format"]) for port in ports}
    walk, lanes = Walk(fields, ports), hardware.vector_lanes
    wide = walk.take(lambda x: x["out"] != 0 and all(x[p] in (0, sizes[p]) for p in ports), lanes)
    loops = [blocks := wide.in_blocks(lanes), *sorted(walk.loops, key=lambda x: abs(x["out"]))]

    def reads(inner: Sequence[Loop]) -> int:
        held, points = len(_held(operands, inner, walk)), iterations(loops)
        return points * (len(operands) - held) + points // iterations(inner) * held

    if folds := "axes" in fields:
        inner = [x for x in loops if x.reduced]
    else:
        inner = min(([x for x in loops if not x[port]] for port in ports), key=reads)
    held, cycles = _held(operands, inner, walk), reads(inner) + VECTOR_LATENCY
    operands = held + [x for x in operands if x not in held]
    outer = [x for x in loops if not any(x is y for y in inner)]
    nest = Nest(inner + outer, encoding.VECTOR_LOOPS)
    fills = {int(fields[f"{guard.port}.fill"]) for guard in walk.guards}
    if len(fills) > 1:
        raise Unsupported("pads all operands of a command with the same value")

    def place(port: str, **more: int) -> dict[str, Any]:
        return nest.counter(port, format=encoding.FORMATS.index(fields[f"{port}.format"]), **more)

    command = {
        "last": nest.last,
        "operands": [
            place(
                x.port,
                broadcast=not wide[x.port],
                guards=sum((guard.port == x.port) << i for i, guard in enumerate(walk.guards)),
                is_scale=x.is_scale,
                scaled=x.scaled,
                multiplier=x.multiplier,
            )
            for x in operands
        ],
        "out": place("out"),
        "guards": nest.guards(walk.guards, encoding.VECTOR_GUARDS),
        "lanes": nest.width(wide, blocks, lanes),
        "inner": nest.mask(inner),
        "held": len(held),
        "last_operand": len(operands) - 1,
        "folds": folds,
        "function": encoding.FUNCTIONS.index(form.function),
        "fill": max(fills, default=0),
        **{key: getattr(form, key) for key in ("constant", "shift", "to_even", "low", "high")},
    }
    places: list[tuple[Path, str, int]] = [(("out",), "out", 0)]
    places += [(("operands", i), x.port, walk.offsets[x.port]) for i, x in enumerate(operands)]
    return Lowered(command, places, nest.reach(walk.guards), cycles)
