"""The models of logic, DSPs, block RAM and clock: what a design is made of, times a price."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from accc.scheduling.fpga.board import RESOURCES, Board
from accc.scheduling.fpga.coarse import Constants, is_cached
from accc.scheduling.fpga.tree import (
    SPATIAL,
    Barrier,
    Count,
    Loop,
    Memory,
    Tasks,
    Tree,
    largest,
    trips_of,
)

Inventory = Mapping[str, Count]

# Prices that are fitted, as `resource_per_part`.
_FITTED = {
    "alms": {
        "kernel": 2000.0,
        "thread_kernel": 4000.0,
        "loop": 500.0,
        "thread_loop": 2000.0,
        "barrier": 1000.0,
        "load_port": 1500.0,
        "store_port": 1500.0,
        "port_byte": 30.0,
        "ram_port": 50.0,
        "register_bit": 0.5,
        "thread_register_bit": 1.0,
        "soft_float_add": 250.0,
        "soft_float_multiply": 60.0,
        "narrow_multiply": 15.0,
        "logic": 16.0,
    },
    "dsps": {"load_port": 2.0, "store_port": 2.0, "constant_multiply": 0.1},
    "ram_blocks": {
        "kernel": 10.0,
        "thread_kernel": 40.0,
        "thread_register_bit": 0.01,
        "thread_loop": 20.0,
        "barrier": 10.0,
        "load_port": 15.0,
        "store_port": 15.0,
        "cache": 30.0,
        "ram_port": 1.0,
    },
}
# Prices that follow from the architecture, or that no measured kernel can teach. A hard
# multiply-add's logic is chosen to agree with published systolic arrays.
_FIXED = {
    "alms": {"hard_float": 40.0, "float_function": 800.0, "wide_multiply": 40.0},
    "dsps": {
        "hard_float": 1.0,
        "soft_float_multiply": 1.0,
        "float_function": 5.0,
        "narrow_multiply": 0.5,
        "wide_multiply": 2.0,
    },
    "ram_blocks": {"ram_block": 1.0, "float_function": 3.0},
}
RESOURCE_PRIORS = {
    **{f"{name}_per_{part}": price for name in _FITTED for part, price in _FITTED[name].items()},
    **{f"{name}_scale": 1.0 for name in RESOURCES},
}
# The clock is a share of the board's typical one, which falls as the device fills.
CLOCK_PRIORS = {
    "clock_scale": 1.2,
    "clock_per_alms": 0.3,
    "clock_per_dsps": 0.03,
    "clock_per_ram_blocks": 0.1,
    "clock_per_shift_loop": 0.1,
}
# The shapes of an M20K, as words by bits.
_RAM_SHAPES = ((512, 40), (1024, 20), (2048, 10))
_PORTS_OF_A_REPLICA = 4


def ram_blocks(memory: Memory) -> Count:
    counts = [np.ceil(memory.depth / d) * np.ceil(memory.bits / b) for d, b in _RAM_SHAPES]
    return memory.banks * np.minimum(np.minimum(counts[0], counts[1]), counts[2])


def inventory(tree: Tree, hard_float: bool) -> dict[str, Count]:
    """How many there are of each part."""
    parts: dict[str, Count] = defaultdict(float)

    def add(part: str, count: Count) -> None:
        parts[part] = parts[part] + count

    # Units that work-groups are dealt to have their own memories; those of an array share them.
    units = largest([trips_of(loops, "unit") for _, loops in tree.steps()]) if tree.threaded else 1
    # Work-items carry their state down the pipeline, which makes the same parts dearer.
    prefix = "thread_" if tree.threaded else ""
    add(prefix + "kernel", units)
    for node, loops in tree.walk():
        if isinstance(node, Barrier):
            add("barrier", units)
        elif isinstance(node, Tasks) and not loops:
            add("kernel", len(node.bodies) - 1)
        elif isinstance(node, Loop) and node.kind in ("sequential", "pipelined"):
            count = (node.trips > 1) * trips_of(loops, "unrolled", "unit")
            add(prefix + "loop", count)
            add("shift_loop", (node.trips > 1) * any(loop.shifts for loop in loops))

    reads: dict[int, Count] = defaultdict(float)
    for step, loops in tree.steps():
        copies = trips_of(loops, *SPATIAL)
        operations = dict(step.operations)
        adds, products = (operations.pop(kind, 0) for kind in ("float_add", "float_multiply"))
        if hard_float:  # one DSP does a product and a sum
            add("hard_float", np.maximum(adds, products) * copies)
        else:
            add("soft_float_add", adds * copies)
            add("soft_float_multiply", products * copies)
        for kind, count in operations.items():
            add(kind, count * copies)
        for each in step.transfers:
            ports = each.ports * trips_of(loops, "unit")
            add("store_port" if each.store else "load_port", ports)
            add("port_byte", ports * each.width)
            add("cache", ports * is_cached(tree, loops, each))
        for use in step.uses:
            memory = tree.memories[use.memory]
            if not memory.registers:
                add("ram_port", units * np.maximum(use.words / memory.banks, 1))
                if not use.store:
                    reads[use.memory] = reads[use.memory] + np.ceil(use.words / memory.banks)

    for number, memory in enumerate(tree.memories):
        if memory.registers:
            add(prefix + "register_bit", units * memory.bits * memory.depth * memory.banks)
        else:
            # A bank is copied for each reader. Work-item kernels clock RAM twice as fast instead.
            replicas = reads[number] / (_PORTS_OF_A_REPLICA if tree.threaded else 1)
            add("ram_block", units * ram_blocks(memory) * np.maximum(np.ceil(replicas), 1))
    for channel in tree.channels:
        add("ram_block", ram_blocks(channel))
    return dict(parts)


def combined(inventories: Sequence[Inventory]) -> dict[str, Count]:
    """The parts of kernels that share a device."""
    names = dict.fromkeys(part for each in inventories for part in each)
    return {part: sum(each.get(part, 0) for each in inventories) for part in names}


def usage(parts: Inventory, board: Board, constants: Constants) -> dict[str, Count]:
    """Each resource that a design takes, the board's own logic included."""
    used = {}
    for name in RESOURCES:
        prices = {part: constants[f"{name}_per_{part}"] for part in _FITTED[name]} | _FIXED[name]
        total = sum(parts.get(part, 0) * price for part, price in prices.items())
        used[name] = board.reserved(name) + total * constants[f"{name}_scale"]
    return used


def clock_mhz(
    parts: Inventory, used: Mapping[str, Count], board: Board, constants: Constants
) -> Count:
    slowing = constants["clock_per_shift_loop"] * (parts.get("shift_loop", 0) > 0)
    for name in RESOURCES:
        share = np.minimum(used[name] / board.capacity(name), 1)
        slowing = slowing + constants[f"clock_per_{name}"] * share
    return board.clock_mhz * constants["clock_scale"] * np.exp(-slowing)
