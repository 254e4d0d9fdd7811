"""What the learned corrections see of a design. All of it is read from the tree."""

from collections.abc import Mapping

import numpy as np

from accc.scheduling.fpga.fine import Timing
from accc.scheduling.fpga.resources import Inventory
from accc.scheduling.fpga.tree import SPATIAL, Count, Tree, largest, trips_of

_PARTS = (
    *(
        "kernel",
        "thread_kernel",
        "thread_register_bit",
        "loop",
        "thread_loop",
        "shift_loop",
        "load_port",
        "store_port",
        "port_byte",
    ),
    *("cache", "ram_port", "ram_block", "register_bit", "soft_float_multiply", "hard_float"),
    *("narrow_multiply", "logic"),
)
_ROLLED = ("sequential", "pipelined")


def of_circuit(tree: Tree, parts: Inventory, used: Mapping[str, Count]) -> dict[str, Count]:
    """What stays the same however many work-items the circuit is given."""
    steps = list(tree.steps())
    features = {part: parts.get(part, 0) for part in _PARTS} | dict(used)
    features["channels"] = len(tree.channels)
    for kind in SPATIAL:
        features[kind] = largest([trips_of(loops, kind) for _, loops in steps])
    uses = [u for step, _ in steps for u in step.uses if not tree.memories[u.memory].registers]
    transfers = [each for each, _ in tree.transfers()]
    for store, name in ((False, "read"), (True, "write")):
        features[f"ram_{name}_words"] = largest([x.words for x in uses if x.store == store])
        own = [each for each in transfers if each.store == store]
        features[f"{name}_width"] = largest([each.width for each in own])
        features[f"{name}_ports"] = largest([each.ports for each in own])
    rams = [memory for memory in tree.memories if not memory.registers]
    features["ram_depth"] = largest([memory.depth for memory in rams])

    # The loops around the reduction, or else around the last step.
    main = next((x for _, x in steps if any(loop.recurrence for loop in x)), steps[-1][1])
    inner, outer = [loop.trips for loop in main if loop.kind in _ROLLED][::-1][:2] or [1], 1
    if len(inner) > 1:
        outer = inner[1]
    features["inner_trips"], features["outer_trips"] = inner[0], np.minimum(outer, 64)
    features["lanes"] = largest([x for step, _ in steps for x in step.operations.values()])
    return features


def of_run(tree: Tree, timing: Timing, clock_mhz: Count) -> dict[str, Count]:
    """How the work flows through the circuit, and which limit is nearest."""
    features = {
        name: getattr(timing, name) / timing.cycles
        for name in ("busy", "latency", "ddr", "ddr_jumps")
    }
    features["clock"] = clock_mhz
    chains = [[x.trips for x in loops if x.kind == "thread"] for _, loops in tree.steps()]
    threads = max(chains, key=len) or [1]
    features["inner_threads"], features["outer_threads"] = threads[-1], threads[0]
    features["threads"] = largest([trips_of(loops, "thread") for _, loops in tree.steps()])
    features["work_items"] = largest(
        [trips_of(loops, "grid", "thread") for _, loops in tree.steps()]
    )
    for store, name in ((False, "read"), (True, "write")):
        own = [each for each, _ in tree.transfers() if each.store == store]
        features[f"longest_{name}"] = largest([each.run for each in own])
        features[f"shortest_{name}"] = -largest([-each.run for each in own], -(2.0**40))
        features[f"{name}_jump"] = largest([each.jump for each in own])
        features[f"{name}_bursts"] = sum(each.bytes / each.run for each in own) / timing.cycles
    return features
