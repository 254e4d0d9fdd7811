"""Runs a linalg function on tensors under construction, so that shapes and constants fold."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import FuncOp, ReturnOp
from xdsl.ir import Block, Region
from xdsl.rewriter import InsertPoint
from xdsl.utils.exceptions import VerifyException

from accc.dialects import program
from accc.dialects.attributes import tensor_type
from accc.dialects.nn.builder import NnBuilder
from accc.dialects.syntax import require
from accc.dialects.weights import Weights
from accc.frontend.batches import Batches, Shapes
from accc.frontend.binding import BATCH
from accc.frontend.linalg import bodies, extensions, functions, literals, named, reader, scalars
from accc.frontend.linalg.bodies import Evaluator, Node
from accc.frontend.linalg.reader import Op, Ref, Text, Typed, refs
from accc.frontend.linalg.structured import Structured, lower
from accc.frontend.linalg.tensor_ops import TENSOR_OPS, Call
from accc.frontend.linalg.views import View, apply
from accc.runtime.errors import Error, suggestion

_log = logging.getLogger("accc")

_CALLS = ("func.call", "util.call")
_LOADS = ("util.global.load", "ml_program.global_load_const")
_ENDS = (*functions.RETURNS, *bodies.YIELDS, bodies.BRANCH_YIELD)
# Each result is the operand in the same position.
_PASS_THROUGH = (
    *(functions.EXPORT, "hal.tensor.barrier", "util.optimization_barrier"),
    *("util.assume.int", "flow.tensor.tie_shape"),
    *("iree_tensor_ext.compute_barrier.start", "iree_tensor_ext.compute_barrier.end"),
)
_OTHERS = (
    "arith.constant",
    "cf.assert",
    "scf.for",
    bodies.BRANCH,
    *extensions.OPS,
    functions.IMPORT,
    functions.BUFFER_DIM,
    bodies.INDEX,
    bodies.EXTRACT,
    bodies.DIM,
)
_MAX_UNROLLED = 4096
# What text that reads, but that upstream's verifier would refuse, can raise.
_MALFORMED = (LookupError, TypeError, ValueError, AttributeError, StopIteration, ArithmeticError)


def import_linalg(
    text: str, origin: str, shapes: Shapes | None = None, dims: Mapping[str, int] | None = None
) -> tuple[ModuleOp, Weights]:
    """The module of the text's entry point, and its weights. `origin` names the text in errors."""
    file = reader.read(text, origin)
    defined = functions.symbols(file)
    entry = functions.entry_point(defined, origin)
    try:
        inputs = functions.inputs(entry)
        sizes = _input_shapes(inputs, {**_batches(inputs, dims or {}), **(shapes or {})})
    except (VerifyException, RecursionError, *_MALFORMED) as error:
        raise _refusal(entry, error) from error

    def imported(shapes: Shapes) -> tuple[ModuleOp, Weights]:
        try:
            return _import(file, defined, entry, shapes)
        except (VerifyException, RecursionError, *_MALFORMED) as error:
            raise _refusal(entry, error) from error

    module, weights = imported(sizes)
    dynamic = [x.name for x in inputs if x.type.shape[:1] == (None,)]
    Batches(sizes, dynamic, ".dim" in text, imported).mark(module, weights)
    return module, weights


def _import(
    file: reader.File, defined: dict[str, Op], entry: Op, shapes: Mapping[str, Sequence[int]]
) -> tuple[ModuleOp, Weights]:
    inputs, ops = functions.inputs(entry), functions.body(entry).ops
    _refuse_unsupported(ops, defined)
    sizes = _input_shapes(inputs, shapes)
    block = Block(arg_types=[tensor_type(sizes[x.name], x.type.format) for x in inputs])
    weights = Weights()
    b = NnBuilder(InsertPoint.at_end(block), weights)
    values = {x.value: View.of(argument) for x, argument in zip(inputs, block.args, strict=True)}
    values |= {x: values[y] for x, y in functions.imported_from(entry).items() if y in values}
    returned = _Importer(b, file, defined).run(ops, values)
    results = [b.materialise(x.dense(b)) for x in returned]
    require(results, "it returns nothing; accc takes linalg on tensors, not on memrefs")
    block.add_op(ReturnOp(*results))
    program.erase_unused(block)

    function = FuncOp("main", (block.arg_types, [x.type for x in results]), Region(block))
    for key, names in (
        (program.INPUTS, [x.name for x in inputs]),
        (program.OUTPUTS, functions.output_names(entry)),
    ):
        function.attributes[key] = program.to_attribute(names)
    return ModuleOp([function]), weights


def _refusal(op: Op, error: Exception) -> Error:
    problem = str(error)
    if not isinstance(error, VerifyException):
        problem = f"it is malformed ({error!r}); check the file with mlir-opt"
    return Error(f"line {op.line} ({op.name}): {problem}")


def _batches(inputs: Sequence[functions.Input], dims: Mapping[str, int]) -> Shapes:
    """Dynamic sizes have no names. The first one of each input is the batch."""
    dynamic = [x for x in inputs if x.type.shape[:1] == (None,) and None not in x.type.shape[1:]]
    for name in (x for x in dims if x != BATCH or not dynamic):
        raise Error(f"--dim: {name!r} is unknown; in linalg, {BATCH!r} is an only, first `?`")
    return {x.name: [size or dims[BATCH] for size in x.type.shape] for x in dynamic if dims}


def _input_shapes(
    inputs: Sequence[functions.Input], given: Mapping[str, Sequence[int]]
) -> dict[str, tuple[int, ...]]:
    declared = {x.name: x.type for x in inputs}
    for name in given:
        if name not in declared:
            raise Error(f"--shape: the model has no input {name!r}; {suggestion(name, declared)}")
    shapes = {}
    for name, type in declared.items():
        spelled = "x".join(str(size or "?") for size in type.shape)
        if name in given:
            shapes[name] = tuple(map(int, given[name]))
            if not type.admits(shapes[name]) or min(shapes[name], default=1) < 1:
                raise Error(f"--shape: {name!r} is {spelled}, and only a ? can be chosen")
            continue
        if None in type.shape[1:]:
            raise Error(
                f"dimension {type.shape.index(None, 1)} of the input {name!r} is dynamic; "
                f"fix it with --shape {name}={spelled}"
            )
        if None in type.shape:
            _log.info("the first dimension of %r is dynamic; it is 1 unless --shape says so", name)
        shapes[name] = tuple(size or 1 for size in type.shape)
    return shapes


def _needed(ops: Sequence[Op]) -> tuple[list[Op], set[Ref]]:
    """The ops that have an effect or lead to one, and the values that those read."""
    kept, used = [], set[Ref]()
    for op in reversed(ops):
        if not op.results or used.intersection(op.results):
            kept.append(op)
            used.update(x for inner in op.walk() for x in inner.operands)
    return kept[::-1], used


def _refuse_unsupported(ops: Sequence[Op], defined: Mapping[str, Op]) -> None:
    known = {*scalars.NAMES, *TENSOR_OPS, *_CALLS, *_LOADS, *_ENDS, *_PASS_THROUGH, *_OTHERS}
    missing: dict[str, int] = {}
    pending, seen = _needed(ops)[0], set[str]()
    for outer in pending:
        for op in outer.walk():
            if op.name not in known and not named.is_structured(op.name):
                missing.setdefault(op.name, op.line)
            elif op.name in _CALLS and (callee := str(functions.symbol(op))) not in seen:
                seen.add(callee)
                pending += _needed(functions.body(defined[callee]).ops)[0]
    if missing:
        listed = ", ".join(f"{name} (line {line})" for name, line in missing.items())
        raise Error(f"unsupported ops: {listed}. Lower the model to linalg on tensors first")


class _Importer:
    def __init__(self, b: NnBuilder, file: reader.File, defined: Mapping[str, Op]) -> None:
        self._b, self._file, self._defined = b, file, defined
        self._unrolled = 0

    def run(self, ops: Sequence[Op], values: dict[Ref, View]) -> list[View]:
        """What a block returns."""
        needed, used = _needed(ops)
        for op in needed:
            try:
                if op.name == functions.IMPORT:
                    continue  # its result is an input
                if op.name in _ENDS:
                    return [values[x] for x in op.operands]
                self._b.location = program.location([self._name(op)])
                results = self._op(op, values, [x in used for x in op.results])
                for name, result in zip(op.results, results, strict=True):
                    if result is not None:
                        values[name] = result
            except (VerifyException, *_MALFORMED) as error:
                raise _refusal(op, error) from error
        raise VerifyException("a block does not end in a return")

    def _name(self, op: Op) -> str:
        """The first name in the op's location, or else its kind and line."""

        def names(words: Any, depth: int) -> Iterator[str]:
            if isinstance(words, str) and depth < 20:
                yield from names(self._file.aliases.get(words), depth + 1)
            elif isinstance(words, list):
                for word, following in zip(words, [*words[1:], None], strict=False):
                    if isinstance(word, Text) and following != ":":  # else a file, with its line
                        yield word.value
                    yield from names(word, depth + 1)

        return next(filter(None, names(op.location, 0)), f"{op.name.partition('.')[2]}:{op.line}")

    def _constant(self, op: Op) -> View:
        """The value of a constant or of a global."""
        value = op.attributes.get("value", op.attributes.get("initial_value"))
        if value is None:
            words = op.words[op.words.index("=") + 1 :] if "=" in op.words else op.words
            words = next((x for x in words if isinstance(x, list)), words)
            value = Typed(words[0], words[2]) if len(words) > 2 else words[0]
        return View.of(*literals.constant(value, self._file.resources))

    def _op(self, op: Op, values: dict[Ref, View], wanted: list[bool]) -> Sequence[View | None]:
        def body(arguments: Sequence[Node]) -> list[Node]:
            block = op.blocks[0]
            written = [word for word in op.words if isinstance(word, list)][-1]
            parameters = dict(zip(refs(block.parameters or written), arguments, strict=False))
            return bodies.read_body(block.ops, parameters, values.__getitem__, self._constant)

        call = Call(self._b, op, values, body)
        if named.is_structured(op.name):
            return self._structured(call, wanted)
        if op.name in TENSOR_OPS:
            return [TENSOR_OPS[op.name](call)]
        if op.name in extensions.OPS:
            return extensions.OPS[op.name](call)
        if op.name in _PASS_THROUGH:
            return [values[x] for x in op.operands[: len(op.results)]]
        if op.name in _CALLS:
            callee = functions.body(self._defined[str(functions.symbol(op))])
            return self.run(
                callee.ops, dict(zip(refs(callee.parameters), call.operands, strict=True))
            )
        if op.name in _LOADS:
            variable = self._defined[str(functions.symbol(op))]
            mutable = "mutable" in variable.words or "is_mutable" in variable.attributes
            require(not mutable, "mutable globals are not supported")
            return [self._constant(variable)]
        match op.name:
            case "arith.constant":
                return [self._constant(op)]
            case "cf.assert":  # one on data is dropped
                message = next((x for x in op.words if isinstance(x, Text)), None)
                failed = (message or op.attributes["msg"]).value
                require(call.operands[0].uniform is not False, f"the model asserts: {failed}")
                return []
            case "scf.for":
                return self._loop(call, values)
            case bodies.BRANCH:
                return self._branch(call, values)
            case functions.BUFFER_DIM:
                axis = literals.bare(op.attributes["index"]) if op.generic else op.after(">")[0]
                return [View.of(np.array(call.operands[0].shape[axis], np.int64))]
        node = bodies.scalar_node(op, [Node(bodies.CAPTURED, view=x) for x in call.operands])
        return [Evaluator(self._b, (), call.operands.__getitem__)(node)]

    def _structured(self, call: Call, wanted: list[bool]) -> Sequence[View | None]:
        op = call.op
        require(op.results, "accc takes linalg on tensors, not on memrefs")
        groups = [op.words[0]] if op.generic else [op.after("ins") or [], op.after("outs")]
        operands = [call.values[x] for x in refs(groups)]
        nodes = [Node(bodies.OPERAND, number=i) for i in range(len(operands))]
        if op.blocks and op.blocks[0].ops[-1].name in bodies.YIELDS:
            yields = call.body(nodes)
        else:
            yields = [named.implied_body(op, nodes, [x.format for x in operands])]
        structured = Structured(operands, named.indexing_maps(op, operands), yields)
        return lower(self._b, structured, wanted)

    def _branch(self, call: Call, values: dict[Ref, View]) -> list[View]:
        """The branch that a constant takes. On data, both are computed."""
        test, blocks = call.operands[0], call.op.blocks
        if not call.op.results:  # it can only assert
            return []
        if test.uniform is not None:
            return self.run(blocks[0 if test.uniform else 1].ops, dict(values))
        pairs = zip(*(self.run(block.ops, dict(values)) for block in blocks), strict=True)
        return [apply(self._b, "select", test, *pair) for pair in pairs]

    def _loop(self, call: Call, values: dict[Ref, View]) -> list[View]:
        """Unrolled: `nn` has no loops."""
        op, names = call.op, call.op.operands
        if op.generic:
            parameters, bounds, initial = refs(op.blocks[0].parameters), names[:3], names[3:]
        else:
            parameters, bounds, initial = names[:1] + names[4::2], names[1:4], names[5::2]
        steps, carried = range(*map(call.number, bounds)), [values[x] for x in initial]
        self._unrolled += len(steps)
        require(self._unrolled <= _MAX_UNROLLED, f"loops run over {_MAX_UNROLLED} times in all")
        for step in steps:
            counter = View.of(np.array(step, values[bounds[0]].format))
            scope = values | dict(zip(parameters, [counter, *carried], strict=True))
            carried = self.run(op.blocks[0].ops, scope)
        return carried
