"""Seeded, randomly wired networks of 100 to 300 operators, in three families."""

import random
import sys
from pathlib import Path

import onnx

sys.path.insert(0, str(Path(__file__).parent.parent / "examples"))
from networks import Graph

FAMILIES = ("randwire", "cells", "unstaged")


def _conv(g: Graph, x: str, c: int, k: int, stride: int = 1) -> str:
    return g.op("Relu", g.op("Conv", x, g.parameter([k, c, 1, 1]), strides=[stride] * 2))


def _small_world(draw: random.Random, nodes: int) -> list[list[int]]:
    """Watts and Strogatz's ring with 4 neighbours and 3 in 4 edges rewired: each node's sources."""
    edges = set()
    for node in range(nodes):
        for hop in (1, 2):
            other = (node + hop) % nodes
            if draw.random() < 0.75:
                other = draw.choice([n for n in range(nodes) if n != node])
            edges.add((min(node, other), max(node, other)))
    return [sorted(a for a, b in edges if b == node) for node in range(nodes)]


def _randwire(g: Graph, draw: random.Random, x: str) -> str:
    """As RandWire: a node sums its sources and applies a separable convolution."""
    c = 8
    for k in (16, 32, 64):
        x, c, made = _conv(g, x, c, k, 2), k, list[str]()
        wiring = _small_world(draw, draw.randint(16, 32))
        for sources in wiring:
            y = g.op("Sum", *(made[i] for i in sources)) if sources else x
            y = g.op("Conv", y, g.parameter([k, 1, 3, 3]), group=k, pads=[1] * 4)
            made.append(_conv(g, y, k, k))
        x = g.op("Sum", *(y for i, y in enumerate(made) if not any(i in s for s in wiring)))
    return x


def _joined(g: Graph, parts: list[tuple[str, int]], k: int) -> tuple[str, int]:
    x = g.op("Concat", *(y for y, _ in parts), axis=1) if len(parts) > 1 else parts[0][0]
    return _conv(g, x, sum(c for _, c in parts), k), k


def _cells(g: Graph, draw: random.Random, x: str) -> str:
    """As architecture search makes them: a node joins any two before it, and has any width."""
    last = x, 8
    for _ in range(draw.randint(5, 8)):
        made, unread = [last], set()
        for _ in range(draw.randint(10, 18)):
            parts = draw.sample(made, min(len(made), draw.choice([1, 2, 2])))
            made.append(_joined(g, parts, draw.randint(2, 16)))
            unread = unread - set(parts) | {made[-1]}
        ends = sorted(unread)
        while len(ends) > 1:
            ends = [*ends[2:], _joined(g, ends[:2], 8)]
        last = ends[0]
    return last[0]


def _unstaged(g: Graph, draw: random.Random, x: str) -> str:
    """No operator that all paths pass: a node joins up to three of the twelve before it."""
    made, unread = [(x, 8)], list[tuple[str, int]]()
    for _ in range(draw.randint(70, 160)):
        parts = draw.sample(made[-12:], min(len(made), draw.choice([1, 1, 2, 2, 3])))
        parts += [y for y in unread if y not in made[-11:] and y not in parts]
        made.append(_joined(g, parts, draw.randint(2, 16)))
        unread = [y for y in unread if y not in parts] + [made[-1]]
    while len(unread) > 1:
        unread = [*unread[2:], _joined(g, unread[:2], 8)]
    return unread[0][0]


def random_graph(seed: int) -> onnx.ModelProto:
    """A network of the family `FAMILIES[seed % 3]`."""
    g = Graph(seed=seed)
    build = (_randwire, _cells, _unstaged)[seed % 3]
    return g.model(build(g, random.Random(seed), g.input("image", [1, 8, 32, 32])))
