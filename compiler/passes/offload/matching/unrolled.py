"""Rolls the steps of an unrolled LSTM back into one operation.

Exporters write a cell in many ways: one product or several, gates in any order, the inputs
projected before the loop or inside it. So a cell is found by its arithmetic, and each gate is
traced back to an affine function of some rows of some tensors. Cells with the same weights, each
reading the state of the one before, are the steps of one LSTM.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from math import prod

import numpy as np
from xdsl.ir import Operation, SSAValue

from accc.dialects import nn, program
from accc.dialects.attributes import format_of, shape_of
from accc.dialects.nn.builder import Value
from accc.passes.offload.matching.matcher import Matcher, Origin
from accc.runtime.formats import FLOATS, Array, numpy_type, parse_number


@dataclass(eq=False)
class _Term:
    """A scalar expression across elementwise ops. `value` is the tensor that holds it, if any."""

    function: str
    operands: tuple["_Term", ...] = ()
    number: float | None = None
    value: SSAValue | None = None

    def pairs(self, function: str) -> Iterator[tuple["_Term", "_Term"]]:
        if self.function == function:
            a, b = self.operands
            yield from ((a, b), (b, a))

    def of(self, function: str) -> "_Term | None":
        """Its operand, if it is this function of one."""
        if function != "sigmoid":
            return self.operands[0] if self.function == function else None
        if self.function == "div" and self.operands[0].number == 1:
            for power, one in self.operands[1].pairs("add"):
                if one.number == 1 and (exponent := power.of("exp")):
                    return exponent.of("neg")
        return None

    def gated(self, function: str) -> Iterator[tuple["_Term", "_Term"]]:
        """g and x, if it is sigmoid(g) * function(x); with no function, sigmoid(g) * x."""
        for gate, other in self.pairs("mul"):
            if (g := gate.of("sigmoid")) and (x := other.of(function) if function else other):
                yield g, x


# A tensor, and which of its rows.
Source = tuple[_Term, tuple[int, ...]]


@dataclass
class _Affine:
    """The sum of `source @ matrix` over all sources, and the `bias`."""

    matrices: dict[Source, Array] = field(default_factory=dict)
    bias: Array = field(default_factory=lambda: np.zeros(1))


@dataclass(eq=False)
class _Cell:
    """`matrices` are [gates, hidden, inputs], and the `bias` is [gates, hidden]."""

    hidden: _Term
    cell: _Term
    last_cell: _Term
    matrices: dict[Source, Array]
    bias: Array

    def recurrent(self) -> Source | None:
        """The source that is the hidden state of the step before."""
        for term, rows in self.matrices:
            whole = term.value is not None and rows == _all_rows(term.value)
            if whole and any(c is self.last_cell for _, c in term.gated("tanh")):
                return term, rows
        return None

    def source(self, matrix: Array, besides: Source | None = None) -> Source | None:
        found = (
            s for s, own in self.matrices.items() if s != besides and np.array_equal(own, matrix)
        )
        return next(found, None)


def _all_rows(x: SSAValue) -> tuple[int, ...]:
    return tuple(range(prod(shape_of(x)[:-1])))


class _Reader:
    def __init__(self, m: Matcher) -> None:
        self._m = m
        self._terms: dict[SSAValue, _Term] = {}
        self._forms: dict[_Term, _Affine | None] = {}
        self.cells: list[_Cell] = []
        for op in m.graph.live():
            if isinstance(op, nn.TensorOp) and format_of(op.result) in FLOATS and m.free(op):
                self._read(op)

    def _term(self, x: SSAValue) -> _Term:
        return self._terms.setdefault(x, _Term("tensor", value=x))

    def _read(self, op: nn.TensorOp) -> None:
        sizes = shape_of(op.result)
        if isinstance(op, nn.ReshapeOp) and sizes and shape_of(op.input)[-1:] == sizes[-1:]:
            self._terms[op.result] = self._term(op.input)
        elif isinstance(op, nn.ElementwiseOp) and sizes and op.full_body.steps:
            varying = [x for x in op.inputs if not isinstance(x.owner, nn.WeightOp)]
            if any(x.type != op.result.type for x in varying):
                return
            terms = [self._term(x) for x in op.inputs]
            for step in op.full_body.steps:
                number = parse_number(step.literal) if step.function == "literal" else None
                terms.append(_Term(step.function, tuple(terms[i] for i in step.operands), number))
            terms[-1].value = op.result
            self._terms[op.result] = terms[-1]
            self.cells += filter(None, [self._cell(terms[-1], sizes[-1])])

    def _cell(self, hidden: _Term, size: int) -> _Cell | None:
        for o, cell in hidden.gated("tanh"):
            for fresh, kept in cell.pairs("add"):
                for (i, g), (f, last) in zip(fresh.gated("tanh"), kept.gated(""), strict=False):
                    forms = [form for gate in (i, o, f, g) if (form := self._affine(gate))]
                    sources = forms[0].matrices.keys() if len(forms) == 4 else None
                    if not sources or any(form.matrices.keys() != sources for form in forms):
                        continue
                    if any(x.shape[1] != size for form in forms for x in form.matrices.values()):
                        continue
                    matrices = {s: np.stack([x.matrices[s].T for x in forms]) for s in sources}
                    bias = np.stack([np.broadcast_to(form.bias, size) for form in forms])
                    return _Cell(hidden, cell, last, matrices, bias)
        return None

    def _affine(self, term: _Term) -> _Affine | None:
        if term not in self._forms:
            self._forms[term] = self._trace(term)
        return self._forms[term]

    def _trace(self, term: _Term) -> _Affine | None:
        if term.number is not None:
            return _Affine(bias=np.full(1, term.number))
        if term.function == "add":
            a, b = map(self._affine, term.operands)
            if a is None or b is None or a.matrices.keys() & b.matrices.keys():
                return None
            return _Affine(a.matrices | b.matrices, a.bias + b.bias)
        op = term.value.owner if term.function == "tensor" and term.value is not None else None
        if isinstance(op, nn.WeightOp):
            rows = np.atleast_1d(self._m.b.known(op.result))  # type: ignore[arg-type]
            rows = rows.reshape(-1, rows.shape[-1])
            return _Affine(bias=rows[0].astype(np.float64)) if (rows == rows[0]).all() else None
        if not isinstance(op, Operation) or not self._m.free(op):
            return None
        if isinstance(op, nn.SliceOp) and (whole := self._affine(self._term(op.input))):
            return _sliced(whole, op)
        return self._product(op) if isinstance(op, nn.MatmulOp) else None

    def _product(self, op: nn.MatmulOp) -> _Affine | None:
        w = self._m.b.known(op.right)
        if not isinstance(w, np.ndarray) or prod(w.shape[:-2]) > 1 or op.scalar_body:
            return None
        joined, parts = self._term(op.left).value, [op.left]
        if joined is not None and isinstance(concat := joined.owner, nn.ConcatOp):
            widths = [shape_of(x)[-1] for x in concat.inputs]
            parts = (
                list(concat.inputs) if len(widths) == 2 and sum(widths) == w.shape[-2] else parts
            )
        ends = np.cumsum([shape_of(x)[-1] for x in parts])
        form = _Affine()
        for x, matrix in zip(parts, np.split(w.reshape(w.shape[-2:]), ends[:-1]), strict=True):
            if isinstance(state := self._m.b.known(x), np.ndarray) and not state.any():
                continue
            form.matrices[self._term(x), _all_rows(x)] = matrix
        return form


def _sliced(whole: _Affine, op: nn.SliceOp) -> _Affine:
    sizes = shape_of(op.input)
    *leading, columns = (
        np.arange(count) * step + start
        for start, step, count in zip(
            op.starts.data, op.steps.data, shape_of(op.result), strict=True
        )
    )
    picked = np.ravel(np.arange(prod(sizes[:-1])).reshape(sizes[:-1])[np.ix_(*leading)]).tolist()
    every = len(columns) == sizes[-1] and op.steps.data[-1] > 0
    matrices = {
        (term, tuple(rows[i] for i in picked)): matrix if every else matrix[:, columns]
        for (term, rows), matrix in whole.matrices.items()
    }
    return _Affine(matrices, np.broadcast_to(whole.bias, sizes[-1])[columns])


@dataclass
class _Chain:
    """`start` is the first hidden state, or None for zeros."""

    weights: Array
    recurrence: Array
    start: Source | None
    cells: list[_Cell] = field(default_factory=list)
    inputs: list[Source] = field(default_factory=list)

    def takes(self, cell: _Cell, state: Source | None) -> Source | None:
        """The input of a cell that has this chain's parameters."""
        alike = np.allclose(cell.bias, self.cells[0].bias, 1e-6, 1e-9)
        return cell.source(self.weights, state) if alike else None


def _chains(cells: list[_Cell]) -> list[_Chain]:
    chains: list[_Chain] = []
    ends: dict[_Term, _Chain] = {}
    unchained: dict[_Term, _Cell] = {}
    for cell in cells:
        state = cell.recurrent()
        if state is None or len(cell.matrices) != 2:
            unchained[cell.hidden] = cell
            continue
        (x,) = cell.matrices.keys() - {state}
        chain = ends.pop(state[0], None)
        if not (
            chain
            and np.array_equal(chain.recurrence, cell.matrices[state])
            and chain.takes(cell, state)
        ):
            chain = _Chain(cell.matrices[x], cell.matrices[state], state)
            chains.append(chain)
        chain.cells.append(cell)
        chain.inputs.append(x)
        ends[cell.hidden] = chain
    for chain in chains:  # the first step has no step before it to tell its state from its input
        if first := chain.start and unchained.get(chain.start[0]):
            state = first.source(chain.recurrence) if len(first.matrices) == 2 else None
            if (own := chain.takes(first, state)) and len(first.matrices) == 1 + (
                state is not None
            ):
                chain.start, chain.cells, chain.inputs = (
                    state,
                    [first, *chain.cells],
                    [own, *chain.inputs],
                )
    return chains


def roll(m: Matcher) -> None:
    for chain in _chains(_Reader(m).cells):
        last_cell = chain.cells[0].last_cell
        known = last_cell.value is not None or last_cell.number is not None
        if known and not _feeds_itself(chain):
            _replace(m, chain)


def _feeds_itself(chain: _Chain) -> bool:
    """Whether an input depends on a state, as a decoder's does. One call needs them all at once."""
    before = set(
        _between([term.value for term, _ in chain.inputs if term.value is not None], set())
    )
    return any(x.hidden.value is not None and x.hidden.value.owner in before for x in chain.cells)


def _replace(m: Matcher, chain: _Chain) -> None:
    b, (_, hidden, inputs), batch = m.b, chain.weights.shape, len(chain.inputs[0][1])
    outputs = [cell.hidden.value for cell in chain.cells if cell.hidden.value is not None]
    steps, format = len(outputs), numpy_type(format_of(outputs[0]))

    def matrix(x: SSAValue) -> Value:
        return b.reshape(b.known(x), (len(_all_rows(x)), shape_of(x)[-1]))

    def rows_of(source: Source) -> Value:
        assert source[0].value is not None
        return b.gather(matrix(source[0].value), np.array(source[1]), 0)

    first, zeros = chain.cells[0].last_cell, np.zeros((batch, hidden), format)
    cell = zeros + (first.number or 0) if first.value is None else matrix(first.value)
    x = b.reshape(b.concat([rows_of(source) for source in chain.inputs], 0), (steps, batch, inputs))
    parameters = (v.astype(format) for v in (chain.weights, chain.recurrence, chain.cells[0].bias))
    state = rows_of(chain.start) if chain.start else zeros, b.expand(cell, zeros.shape)
    sources = [*chain.inputs, *filter(None, [chain.start])]
    covered = _between(outputs, {first.value, *(term.value for term, _ in sources)})
    macs = steps * batch * 4 * hidden * (inputs + hidden)
    origin = Origin(tuple(program.node_names(*covered)), "lstm", macs)
    states = m.call("lstm", [x, *parameters, *state], origin)
    for step, value in enumerate([*outputs, chain.cells[-1].cell.value]):
        if value is not None:
            m.graph.equate(
                value, b.reshape(b.along(states, 0, range(step, step + 1)), shape_of(value))
            )


def _between(results: list[SSAValue], sources: set[SSAValue | None]) -> list[Operation]:
    """The ops that lead from the sources to the results, in the order of their block."""
    found: set[Operation] = set()
    pending = list(results)
    while pending:
        x = pending.pop()
        if x not in sources and isinstance(x.owner, nn.TensorOp) and x.owner not in found:
            found.add(x.owner)
            pending += x.owner.operands
    block = next(iter(found)).parent if found else None
    return [op for op in (block.ops if block else ()) if op in found]
