"""What a chain of elementwise ops computes at each [batch, query, key], as one expression."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from xdsl.ir import Operation

from accc.dialects import nn
from accc.dialects.attributes import format_of
from accc.passes.nn.attention.views import View, varies
from accc.runtime.formats import FLOATS, Number, parse_number, working_format
from accc.runtime.scalar import Body, BodyBuilder, Step

# Ops that one expression is read from, at most. What lies behind them becomes an operand.
_MOST_OPS = 96


@dataclass(frozen=True, eq=False)
class Term:
    """A scalar function of other terms, a literal, or a `read` of `view`."""

    function: str
    format: str
    operands: tuple["Term", ...] = ()
    literal: str = ""
    view: View | None = None

    @staticmethod
    def constant(value: Number, format: str) -> "Term":
        return Term("literal", format, literal=Step.constant(value, format).literal)

    @staticmethod
    def read(view: View) -> "Term":
        return Term("read", format_of(view.tensor), view=view)

    @property
    def value(self) -> Number | None:
        return parse_number(self.literal) if self.literal else None

    def to(self, format: str) -> "Term":
        if format == self.format:
            return self
        if self.value is not None and format.startswith("float"):
            return Term.constant(self.value, format)
        return Term("cast", format, (self,))

    def walk(self) -> Iterator["Term"]:
        """Each term once, after its operands."""
        seen, stack = {self}, [(self, iter(self.operands))]
        while stack:
            if (operand := next((x for x in stack[-1][1] if x not in seen), None)) is None:
                yield stack.pop()[0]
            else:
                seen.add(operand)
                stack.append((operand, iter(operand.operands)))

    def reads(self) -> list["Term"]:
        return [term for term in self.walk() if term.view]

    def dependants(self, of: "Term") -> set["Term"]:
        found = {of}
        for term in self.walk():
            if not found.isdisjoint(term.operands):
                found.add(term)
        return found

    def rewritten(self, rule: Callable[["Term", "Term"], "Term"]) -> "Term":
        """`rule` gets each term as it was, and with its operands rewritten."""
        done: dict[Term, Term] = {}
        for term in self.walk():
            operands = tuple(done[x] for x in term.operands)
            same = operands == term.operands
            done[term] = rule(term, term if same else replace(term, operands=operands))
        return done[self]

    def replaced(self, old: "Term", new: "Term") -> "Term":
        return self.rewritten(lambda was, now: new if was is old else now)

    def body(self, arguments: Sequence["Term"]) -> Body:
        builder = BodyBuilder([x.format for x in arguments])
        numbers = {x: i for i, x in enumerate(arguments)}
        for x in self.walk():
            if x not in numbers:
                operands = tuple(numbers[operand] for operand in x.operands)
                numbers[x] = builder.add(Step(x.function, x.format, operands, x.literal))
        return builder.finish(numbers[self])


def uncast(term: Term, format: str) -> Term:
    """Casts to `format`, or to something wider, are no rounding that the model wants."""
    harmless = (format, working_format(format), "float64")
    while term.function == "cast" and term.format in harmless and term.operands[0].format in FLOATS:
        term = term.operands[0]
    return term


def factor_of(term: Term) -> tuple[Term, float] | None:
    """`term` as another times a positive number."""
    if term.function not in ("mul", "div"):
        return None
    x, by = term.operands
    if term.function == "mul" and by.value is None:
        x, by = by, x
    if by.value is None or not 1e-12 < by.value < 1e12:
        return None
    return x, by.value if term.function == "mul" else 1 / by.value


class Reader:
    """Reads terms, and remembers the term that each op on the way computes.

    It stops at tensors that are the same for all queries or all keys: those are small, and cheaper
    to compute once.
    """

    def __init__(self) -> None:
        self.opened: list[tuple[Operation, Term]] = []
        self._terms: dict[View, Term] = {}
        self._left = _MOST_OPS

    def term(self, view: View) -> Term:
        if view not in self._terms:
            self._left -= 1
            inner = self._open(view) if self._left > 0 else None
            self._terms[view] = inner or Term.read(view)
            if inner and isinstance(view.tensor.owner, Operation):
                self.opened.append((view.tensor.owner, inner))
        return self._terms[view]

    def _open(self, view: View) -> Term | None:
        if before := view.before_moving():
            return self.term(before)
        op = view.tensor.owner
        if not isinstance(op, nn.ElementwiseOp):
            return None
        if any(digits and not varies(digits) for digits in view.axes[1:]):
            return None
        views = [x for x in map(view.broadcast_from, op.inputs) if x]
        if len(views) < len(op.inputs):
            return None
        return inlined(op.full_body, list(map(self.term, views)))

    def owns(self, root: Term, source: Term, user: Operation) -> bool:
        """Whether all that is made from `source`, on the way to `root`, serves only `user`."""
        assert source.view is not None
        dependants = root.dependants(source)
        ops = {op for op, term in self.opened if term in dependants}
        made = [source.view.tensor, *(op.results[0] for op in ops)]
        once = sum(x.view is not None and x.view.tensor in made for x in root.walk()) == 1
        return once and all(use.operation in (user, *ops) for x in made for use in x.uses)


def inlined(body: Body, arguments: Sequence[Term]) -> Term:
    terms = list(arguments)
    for step in body.steps:
        operands = tuple(terms[i] for i in step.operands)
        terms.append(Term(step.function, step.format, operands, step.literal))
    return terms[-1]
