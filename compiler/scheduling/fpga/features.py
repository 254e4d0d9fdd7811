"""What the learned corrections see of a design. All of it is read from the tree."""

from collections.abc import Mapping

import numpy as np

from accc.scheduling.fpga.resources import Inventory
from accc.scheduling.fpga.tree import SPATIAL, Count, Tasks, Tree, largest, trips_of

_PARTS = (
    *("kernel", "thread_kernel", "loop", "thread_loop", "shift_loop", "load_port", "store_port"),
    *("port_byte", "cache", "ram_port", "ram_block", "register_bit", "thread_register_bit"),
    *("soft_float_multiply", "hard_float", "narrow_multiply", "logic"),
)
_ROLLED = ("sequential", "pipelined")
_SIDES = ((False, "read"), (True, "write"))


def style(tree: Tree) -> str:
    """A correction never applies to a style of design that was not measured."""
    if tree.threaded:
        return "work-items"
    return "tasks" if any(isinstance(node, Tasks) for node in tree.body) else "one task"


def of_loops(tree: Tree) -> dict[str, Count]:
    """The shape of the tree, whatever its steps compute and however many work-items run."""
    steps = list(tree.steps())
    features = {kind: largest([trips_of(loops, kind) for _, loops in steps]) for kind in SPATIAL}
    # The loops around the reduction, or else around the last step, from the inside out.
    main = next((x for _, x in steps if any(loop.recurrence for loop in x)), steps[-1][1])
    rolled = [loop.trips for loop in reversed(main) if loop.kind in _ROLLED] + [1, 1]
    unrolled = [loop.trips for loop in reversed(main) if loop.kind == "unrolled"] + [1, 1]
    features |= {"inner_trips": rolled[0], "outer_trips": np.minimum(rolled[1], 64)}
    features |= {"inner_unrolled": unrolled[0], "outer_unrolled": unrolled[1]}
    for store, name in _SIDES:
        own = [(each, loops) for each, loops in tree.transfers() if each.store == store]
        features[f"{name}_width"] = largest([each.width for each, _ in own])
        features[f"{name}_ports"] = largest([each.ports for each, _ in own])
        features[f"{name}_unrolled"] = largest([trips_of(loops, "unrolled") for _, loops in own])
    return features


def of_circuit(tree: Tree, parts: Inventory, used: Mapping[str, Count]) -> dict[str, Count]:
    """What stays the same however many work-items the circuit is given."""
    steps = [step for step, _ in tree.steps()]
    features = of_loops(tree) | {part: parts.get(part, 0) for part in _PARTS} | dict(used)
    uses = [use for step in steps for use in step.uses if not tree.memories[use.memory].registers]
    for store, name in _SIDES:
        features[f"ram_{name}_words"] = largest([x.words for x in uses if x.store == store])
    features["ram_depth"] = largest([x.depth for x in tree.memories if not x.registers])
    features["lanes"] = largest([count for step in steps for count in step.operations.values()])
    return features


def of_run(
    tree: Tree, limits: Mapping[str, Count], cycles: Count, clock_mhz: Count
) -> dict[str, Count]:
    """How work flows through the circuit, and how near the modelled `cycles` each limit is."""
    features = {name: limit / cycles for name, limit in limits.items()} | {"clock": clock_mhz}
    around = [loops for _, loops in tree.steps()]
    threads = max(
        ([x.trips for x in loops if x.kind == "thread"] for loops in around), key=len
    ) or [1]
    features["inner_threads"], features["outer_threads"] = threads[-1], threads[0]
    features["threads"] = largest([trips_of(loops, "thread") for loops in around])
    features["work_items"] = largest([trips_of(loops, "grid", "thread") for loops in around])
    turns = largest([trips_of(loops, "grid", "thread", *_ROLLED) for loops in around])
    features["interval"] = cycles / turns
    for store, name in _SIDES:
        own = [(each, loops) for each, loops in tree.transfers() if each.store == store]
        features[f"longest_{name}"] = largest([each.run for each, _ in own])
        features[f"shortest_{name}"] = -largest([-each.run for each, _ in own], -(2.0**40))
        features[f"{name}_jump"] = largest([each.jump for each, _ in own])
        features[f"{name}_bursts"] = sum(each.bytes / each.run for each, _ in own) / cycles
        features[f"{name}_bytes"] = sum(each.bytes for each, _ in own) / cycles
        visits = largest([trips_of(loops, "grid", "thread", *_ROLLED) for _, loops in own])
        features[f"{name}_occupancy"] = visits / cycles
    return features
