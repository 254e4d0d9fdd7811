"""Control flow and sequences: branches that are known or alike, and a known number of rounds."""

from collections.abc import Sequence
from contextlib import suppress
from itertools import count

import numpy as np
import onnx

from accc.dialects.nn.builder import LimitError, NnBuilder, Value, format, shape
from accc.frontend.limits import MAX_OPEN_ITERATIONS
from accc.frontend.onnx.ops.entries import Entry, TensorList, tensor_of
from accc.frontend.onnx.ops.movement import split
from accc.frontend.onnx.ops.node import Node, Results, axis_of, imports, known
from accc.runtime.errors import Error

# Exporters write a huge count for a loop that its condition ends.
_ENDLESS = 2**31 - 1


def _decided(b: NnBuilder, entry: Entry, what: str) -> int:
    problem = f"its {what} makes data-dependent control flow"
    return int(known(b, tensor_of(b, entry), problem).item())


def _stacked(b: NnBuilder, parts: Sequence[Value], axis: int) -> Value:
    if not parts:
        raise Error("it has nothing to join, and an empty result is not supported")
    axis = axis_of(axis, len(shape(parts[0])) + 1)
    return b.concat([b.reshape(x, (*shape(x)[:axis], 1, *shape(x)[axis:])) for x in parts], axis)


def _entry_at(b: NnBuilder, x: Value, axis: int, position: int) -> Value:
    return b.gather(x, np.asarray(position), axis)


@imports("If")
def _if(b: NnBuilder, node: Node) -> Results:
    branches = node.attribute("else_branch"), node.attribute("then_branch")
    if not isinstance(test := b.folded(node[0]), np.ndarray):
        with suppress(_Unlike):
            return _either(b, node, b.reshape(test, ()), branches)
    return node.place.subgraph(branches[bool(_decided(b, test, "condition"))], [])


class _Unlike(Exception):
    """One branch cannot stand in for the other."""


def _either(b: NnBuilder, node: Node, test: Value, branches: Sequence[onnx.GraphProto]) -> Results:
    """On data, both branches are computed."""
    sides = []
    for branch, taken in zip(branches, (b.apply("xor", test, True), test), strict=True):
        try:
            with b.only_if(taken):
                sides.append([tensor_of(b, x) for x in node.place.subgraph(branch, [])])
        except LimitError:
            raise
        except Error as error:
            raise _Unlike from error
    no, yes = ([(shape(x), format(x)) for x in side] for side in sides)
    if no != yes:
        raise _Unlike
    return [b.apply("select", test, x, y) for y, x in zip(*sides, strict=True)]


@imports("Loop")
def _loop(b: NnBuilder, node: Node) -> Results:
    body, state = node.attribute("body"), [node.entry(i) for i in range(2, len(node.operands))]
    rounds = _decided(b, node.entry(0), "trip count") if node.has(0) else _ENDLESS
    if rounds < _ENDLESS:
        node.place.reserve(rounds * max(len(body.node), 1))
    going: Entry = node.entry(1) if node.has(1) else np.asarray(True)
    scanned: list[list[Value]] = [[] for _ in body.output[1 + len(state) :]]
    for i in count():
        if i >= rounds or (node.has(1) and not _decided(b, going, "condition")):
            break
        if rounds >= _ENDLESS and i == MAX_OPEN_ITERATIONS:
            raise LimitError(
                f"its control flow has not ended after the limit of {i:,} rounds; "
                "export the loop with a trip count"
            )
        going, *results = node.place.subgraph(body, [np.asarray(i, np.int64), going, *state])
        state, rest = results[: len(state)], results[len(state) :]
        for parts, entry in zip(scanned, rest, strict=True):
            parts.append(tensor_of(b, entry))
    wanted = enumerate(scanned, len(state))
    return [*state, *(_stacked(b, parts, 0) if node.wants(i) else None for i, parts in wanted)]


@imports("Scan")
def _scan(b: NnBuilder, node: Node) -> Results:
    if node.opset < 9:
        raise Error("the control flow of opset 8 is not supported; convert the model to opset 9")
    body, carried = node.attribute("body"), len(node.operands) - node.attribute("num_scan_inputs")
    if not 0 <= carried < len(node.operands):
        raise Error("num_scan_inputs does not suit its inputs")
    state: list[Entry] = [node.entry(i) for i in range(carried)]
    inputs, scanned = node.all()[carried:], [list[Value]() for _ in body.output[carried:]]

    def setting(name: str, like: Sequence[object]) -> list[int]:
        return node.attribute(f"scan_{name}", None) or [0] * len(like)

    axes = [
        axis_of(a, len(shape(x)))
        for a, x in zip(setting("input_axes", inputs), inputs, strict=True)
    ]
    (steps,) = {shape(x)[axis] for x, axis in zip(inputs, axes, strict=True)}
    node.place.reserve(steps * max(len(body.node), 1))
    sources = list(zip(inputs, axes, setting("input_directions", inputs), strict=True))
    for i in range(steps):
        items = [_entry_at(b, x, axis, steps - 1 - i if back else i) for x, axis, back in sources]
        results = node.place.subgraph(body, [*state, *items])
        state = results[:carried]
        for parts, entry in zip(scanned, results[carried:], strict=True):
            parts.append(tensor_of(b, entry))
    ways = zip(
        scanned, setting("output_axes", scanned), setting("output_directions", scanned), strict=True
    )
    return [*state, *(_stacked(b, parts[:: -1 if back else 1], axis) for parts, axis, back in ways)]


def _items(node: Node) -> list[Value]:
    if not isinstance(sequence := node.entry(0), TensorList):
        raise Error("its first input must be a sequence")
    return list(sequence.items)


@imports("SequenceEmpty", "SequenceConstruct")
def _construct(b: NnBuilder, node: Node) -> Entry:
    node.ignore("dtype")  # the tensors that are put in have their own
    return TensorList(tuple(node[i] for i in range(len(node.operands))))


@imports("SequenceLength")
def _length(b: NnBuilder, node: Node) -> Entry:
    return np.asarray(len(_items(node)), np.int64)


@imports("SequenceAt", "SequenceErase", "SequenceInsert")
def _access(b: NnBuilder, node: Node) -> Entry:
    items, inserts = _items(node), node.op_type == "SequenceInsert"
    given = 2 if inserts else 1
    at = int(node.scalar(given)) if node.has(given) else len(items) - (not inserts)
    if not -len(items) <= at < len(items) + inserts:
        raise Error(f"position {at} is outside a sequence of {len(items)}")
    if node.op_type == "SequenceAt":
        return items[at]
    if inserts:
        items.insert(at, node[1])
    else:
        del items[at]
    return TensorList(tuple(items))


@imports("SplitToSequence")
def _split_to_sequence(b: NnBuilder, node: Node) -> Entry:
    axis = axis_of(node.attribute("axis", 0), len(node.shape(0)))
    size, keep = node.shape(0)[axis], node.flag("keepdims", True) or node.has(1)
    given = node.constant(1) if node.has(1) else np.asarray(1)
    if not given.ndim and given < 1:
        raise Error("the size of its parts must be positive")
    starts = range(0, size, size + 1 if given.ndim else int(given))
    node.place.charge(max(len(starts), given.size))
    if not keep:
        return TensorList(tuple(_entry_at(b, node[0], axis, i) for i in starts))
    sizes = given.ravel().tolist() if given.ndim else [min(int(given), size - i) for i in starts]
    return TensorList(tuple(split(b, node[0], axis, sizes)))


@imports("ConcatFromSequence")
def _concat_from_sequence(b: NnBuilder, node: Node) -> Entry:
    items, axis = _items(node), node.attribute("axis")
    if node.flag("new_axis") or not items:
        return _stacked(b, items, axis)
    return b.concat(items, axis_of(axis, len(shape(items[0]))))
