"""The structure of ONNX graphs: what a node reads, in which order nodes run, and how many."""

import heapq
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import onnx

from accc.frontend.limits import check_nesting, check_nodes
from accc.runtime.errors import Error, suggestion

# A model's own functions, by domain, name and overload.
Functions = Mapping[tuple[str, str, str], onnx.FunctionProto]


def node_name(node: onnx.NodeProto) -> str:
    """Exporters may leave a node unnamed; then its first output names it."""
    return text(node.name or next(filter(None, node.output), node.op_type))


def text(name: str | bytes) -> str:
    """Protocol buffers give bytes for a name that is not UTF-8."""
    return name if isinstance(name, str) else name.decode(errors="backslashreplace")


def domain_of(node: onnx.NodeProto | onnx.OperatorSetIdProto) -> str:
    return "" if node.domain == "ai.onnx" else text(node.domain)


def kind_of(node: onnx.NodeProto) -> str:
    """The op's name, after its domain if that is not the standard one."""
    return f"{domain_of(node)}.{text(node.op_type)}".removeprefix(".")


def function_key(node: onnx.NodeProto) -> tuple[str, str, str]:
    return node.domain, node.op_type, node.overload


def subgraphs(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    for attribute in node.attribute:
        if attribute.HasField("g"):
            yield attribute.g
        yield from attribute.graphs


def messages_in(message: Any, kind: str) -> Iterator[Any]:
    """All protocol buffers of one kind: in initializers, attributes, subgraphs and functions."""
    if message.DESCRIPTOR.name == kind:
        yield message
    if message.DESCRIPTOR.name != "TensorProto":  # listing its fields would copy its data
        for field, value in message.ListFields():
            if field.message_type is not None:
                for item in [value] if hasattr(value, "ListFields") else value:
                    yield from messages_in(item, kind)


def reads(node: onnx.NodeProto, depth: int = 0) -> list[str]:
    """A node's inputs, and the tensors that its subgraphs take from around it."""
    names = list(node.input)
    for graph in subgraphs(node):
        check_nesting(depth + 1)
        own = {x.name for x in (*graph.input, *graph.initializer)}
        own.update(x.values.name for x in graph.sparse_initializer)
        own.update(name for inner in graph.node for name in inner.output)
        used = [name for inner in graph.node for name in reads(inner, depth + 1)]
        names += [name for name in (*used, *(x.name for x in graph.output)) if name not in own]
    return list(dict.fromkeys(filter(None, names)))


def check_size(graph: onnx.GraphProto, functions: Functions) -> None:
    """Refuses too many nodes, or too deep a nesting, without expanding anything."""
    sizes: dict[tuple[str, str, str], int] = {}

    def count(nodes: Sequence[onnx.NodeProto], depth: int) -> int:
        check_nesting(depth)
        check_nodes(total := len(nodes))
        for node in nodes:
            total += sum(count(inner.node, depth + 1) for inner in subgraphs(node))
            if (key := function_key(node)) in functions:
                if key not in sizes:
                    sizes[key] = count(functions[key].node, depth + 1)
                total += sizes[key]
        check_nodes(total)
        return total

    count(graph.node, 0)


def needed_nodes(
    listed: Iterable[onnx.NodeProto], outputs: Sequence[str], given: Iterable[str]
) -> list[onnx.NodeProto]:
    """The nodes that `outputs` depend on, sorted, and otherwise in the file's order."""
    nodes, known = list(listed), set(given)
    writers: dict[str, int] = {}
    for i, node in enumerate(nodes):
        for name in filter(None, node.output):
            if name in known or name in writers:
                raise Error(f"the tensor {name!r} is defined twice; export the model again")
            writers[name] = i
    for name in outputs:
        if name not in writers and name not in known:
            names = map(text, writers)
            raise Error(f"the model has no tensor {name!r}; {suggestion(text(name), names)}")
    waiting: dict[int, set[int]] = {}
    followers: dict[int, list[int]] = {}
    pending = [writers[name] for name in outputs if name in writers]
    while pending:
        if (i := pending.pop()) in waiting:
            continue
        names_read = reads(nodes[i])
        for name in names_read:
            if name not in writers and name not in known:
                raise Error(
                    f"node {node_name(nodes[i])!r} reads {name!r}, which nothing defines; "
                    "export the model again"
                )
        waiting[i] = {writers[name] for name in names_read if name in writers}
        pending += waiting[i]
        for writer in waiting[i]:
            followers.setdefault(writer, []).append(i)
    ready = sorted(i for i in waiting if not waiting[i])
    order = []
    while ready:
        order.append(nodes[i := heapq.heappop(ready)])
        for follower in followers.get(i, ()):
            waiting[follower].remove(i)
            if not waiting[follower]:
                heapq.heappush(ready, follower)
    if stuck := [i for i in sorted(waiting) if waiting[i]]:
        seen, at = set(), stuck[0]
        while at not in seen:
            seen.add(at)
            at = min(waiting[at])
        raise Error(
            f"the graph has a cycle through node {node_name(nodes[at])!r}; "
            "no tensor may depend on itself, so export the model again"
        )
    return order
