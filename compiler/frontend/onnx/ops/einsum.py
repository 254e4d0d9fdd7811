"""Einsum, as transposes, sums and matrix products, from left to right."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from math import prod

from accc.dialects.nn.builder import NnBuilder, Value, shape
from accc.frontend.onnx.ops.node import Node, imports
from accc.runtime.errors import Error


@dataclass(frozen=True)
class _Term:
    """A tensor with a label for each axis. The axes of an ellipsis are numbered from its end."""

    value: Value
    labels: Sequence[str]

    @property
    def sizes(self) -> dict[str, int]:
        return dict(zip(self.labels, shape(self.value), strict=True))

    def grouped(self, b: NnBuilder, *groups: Sequence[str]) -> Value:
        """With one axis for each group of labels."""
        order = [self.labels.index(label) for group in groups for label in group]
        sizes = [prod(self.sizes[label] for label in group) for group in groups]
        return b.reshape(b.transpose(self.value, order), sizes)

    def keeping(self, b: NnBuilder, kept: Collection[str]) -> "_Term":
        """Summed over all other labels, and without the axes of size 1, which broadcast."""
        axes = [i for i, label in enumerate(self.labels) if label not in kept]
        labels = [label for label in self.labels if label in kept and self.sizes[label] != 1]
        total = b.reduce("add", self.value, axes)
        return _Term(b.reshape(total, [self.sizes[label] for label in labels]), labels)


def parse_equation(equation: str, ranks: Sequence[int]) -> tuple[list[list[str]], list[str]]:
    """The labels of each input's axes, and of the result's."""
    left, arrow, right = equation.replace(" ", "").partition("->")
    terms = left.split(",")
    wellformed = all(re.fullmatch(r"[a-zA-Z]*(\.\.\.)?[a-zA-Z]*", t) for t in (*terms, right))
    if not wellformed or len(terms) != len(ranks):
        raise Error(f"{equation!r} is not an equation for {len(ranks)} inputs")

    def labels(term: str, hidden: int) -> list[str]:
        before, dots, after = term.partition("...")
        return [*before, *(str(i) for i in range(hidden * bool(dots), 0, -1)), *after]

    hidden = [rank - len(term.replace("...", "")) for term, rank in zip(terms, ranks, strict=True)]
    inputs = list(map(labels, terms, hidden))
    if list(map(len, inputs)) != list(ranks):
        raise Error(f"{equation!r} does not suit inputs of ranks {list(ranks)}")
    counts = Counter(label for term in inputs for label in term)
    if not arrow:
        right = "..." + "".join(sorted(x for x in counts if counts[x] == 1 and x.isalpha()))
    output = labels(right, max(hidden))
    if len(set(output) & counts.keys()) != len(output):
        raise Error(f"the result of {equation!r} repeats a label, or has one that no input has")
    return inputs, output


def _diagonal(b: NnBuilder, x: Value, labels: Sequence[str]) -> _Term:
    for first, label in enumerate(labels):
        if label in labels[first + 1 :]:
            second, size = labels.index(label, first + 1), shape(x)[first]
            if shape(x)[second] != size:
                raise Error(f"the axes labelled {label!r} differ in size")
            rest = [i for i in range(len(labels)) if i not in (first, second)]
            moved = b.transpose(x, [*rest, first, second])
            flat = b.reshape(moved, [*shape(moved)[:-2], size * size])
            diagonal = b.along(flat, len(rest), range(0, size * size, size + 1))
            return _diagonal(b, diagonal, [*(labels[i] for i in rest), label])
    return _Term(x, labels)


def _contract(b: NnBuilder, left: _Term, right: _Term, kept: Collection[str]) -> _Term:
    left = left.keeping(b, {*kept, *(x for x, size in right.sizes.items() if size != 1)})
    right = right.keeping(b, {*kept, *left.labels})
    shared = [x for x in left.labels if x in right.labels]
    batch, summed = [x for x in shared if x in kept], [x for x in shared if x not in kept]
    rows, columns = ([x for x in term.labels if x not in shared] for term in (left, right))
    pair = left.grouped(b, batch, rows, summed), right.grouped(b, batch, summed, columns)
    product = b.matmul(*pair) if summed else b.apply("mul", *pair)
    labels, sizes = [*batch, *rows, *columns], left.sizes | right.sizes
    return _Term(b.reshape(product, [sizes[label] for label in labels]), labels)


@imports("Einsum")
def _einsum(b: NnBuilder, node: Node) -> Value:
    values = node.all()
    inputs, output = parse_equation(node.attribute("equation"), [len(shape(x)) for x in values])
    terms = [_diagonal(b, x, labels) for x, labels in zip(values, inputs, strict=True)]
    sizes: dict[str, int] = {}
    for label, size in (item for term in terms for item in term.sizes.items()):
        if size != 1 and sizes.setdefault(label, size) != size:
            raise Error(f"the axes labelled {label!r} have sizes {sizes[label]} and {size}")
    total = terms[0]
    for i, term in enumerate(terms[1:], 2):
        later = (label for other in terms[i:] for label in other.labels)
        total = _contract(b, total, term, {*output, *later})
    total = total.keeping(b, output)
    return total.grouped(b, *([label] if label in total.labels else [] for label in output))
