"""Picks one program from an e-graph. A node that several others use is paid for once."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter


@dataclass(frozen=True)
class Node:
    """One way to compute the class `group`, from the classes `children`."""

    group: int
    children: tuple[int, ...]
    cost: int


@dataclass(frozen=True)
class Solution:
    """The number of the node for each class that is needed. None costs less than `lower_bound`."""

    choice: Mapping[int, int]
    cost: int
    lower_bound: int
    reason: str


def solve(
    nodes: Sequence[Node], roots: Sequence[int], known: Mapping[int, int], effort: float
) -> Solution:
    """The cheapest acyclic choice that covers `roots`, starting from the valid one `known`.

    `effort` is in CP-SAT's deterministic seconds.
    """
    from ortools.sat.python import cp_model

    model, members = cp_model.CpModel(), defaultdict(list)
    picked = [model.new_bool_var("") for _ in nodes]
    for node, pick in zip(nodes, picked, strict=True):
        members[node.group].append(pick)
    groups = sorted({*members, *roots, *(child for node in nodes for child in node.children)})
    needed = {group: model.new_bool_var("") for group in groups}
    cycles = _cycles(nodes, len(groups) and groups[-1] + 1)
    depth = {group: model.new_int_var(0, len(cycles), "") for group in cycles}
    for group in groups:
        model.add(sum(members[group]) == needed[group])
    for group in roots:
        model.add(needed[group] == 1)
    # At most one node of a class is picked, so all those with one child imply it together.
    readers = defaultdict(list)
    for node, pick in zip(nodes, picked, strict=True):
        for child in dict.fromkeys(node.children):
            readers[node.group, child].append(pick)
            if child in cycles and cycles[child] == cycles.get(node.group):
                model.add(depth[node.group] > depth[child]).only_enforce_if(pick)
    for (_, child), picks in readers.items():
        model.add(sum(picks) <= needed[child])
    model.minimize(sum(node.cost * pick for node, pick in zip(nodes, picked, strict=True)))

    solver = cp_model.CpSolver()
    solver.parameters.num_workers = 1  # several workers race, and so differ from run to run
    solver.parameters.max_deterministic_time = effort
    solver.parameters.linearization_level = 2
    status = solver.solve(model)
    choices, bound = [reached(nodes, roots, known)], 0
    if status in (cp_model.OPTIMAL, cp_model.FEASIBLE):
        found = {node.group: i for i, node in enumerate(nodes) if solver.value(picked[i])}
        choices.insert(0, reached(nodes, roots, found))
        bound = int(solver.best_objective_bound)
    costs = [sum(nodes[i].cost for i in choice.values()) for choice in choices]
    cost, proven = min(costs), status == cp_model.OPTIMAL
    reason = "no choice costs less" if proven else "the work limit was reached"
    return Solution(choices[costs.index(cost)], cost, cost if proven else bound, reason)


def reached(
    nodes: Sequence[Node], roots: Sequence[int], choice: Mapping[int, int]
) -> dict[int, int]:
    """The part of a choice that the roots need, children first. It checks that choice, too."""
    graph: dict[int, tuple[int, ...]] = {}
    pending = list(roots)
    while pending:
        if (group := pending.pop()) not in graph:
            assert group in choice and nodes[choice[group]].group == group, "a class has no node"
            graph[group] = nodes[choice[group]].children
            pending += graph[group]
    try:
        return {group: choice[group] for group in TopologicalSorter(graph).static_order()}
    except CycleError as error:
        raise AssertionError("the choice has a cycle") from error


def _cycles(nodes: Sequence[Node], size: int) -> dict[int, int]:
    """For each class that can reach itself, the number of its strongly connected component."""
    import numpy as np
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    edges = np.array([(node.group, child) for node in nodes for child in node.children], int)
    if not edges.size:
        return {}
    graph = coo_array((np.ones(len(edges)), tuple(edges.T)), shape=(size, size))
    labels = connected_components(graph, connection="strong")[1]
    inner = edges[labels[edges[:, 0]] == labels[edges[:, 1]]]
    return {int(group): int(labels[group]) for group in np.unique(inner)}
