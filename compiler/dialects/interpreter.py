"""Executes the IR itself, at any stage, so that each pass can be checked on small models."""

from collections.abc import Sequence

import numpy as np
from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import ReturnOp
from xdsl.ir import SSAValue

from accc.dialects import accel, nn, program
from accc.dialects import looptree as lt
from accc.dialects.attributes import shape_of
from accc.dialects.nest_interpreter import run_nest
from accc.dialects.weights import Weights
from accc.runtime.errors import Error
from accc.runtime.formats import Array


def interpret(module: ModuleOp, weights: Weights, inputs: Sequence[Array]) -> list[Array]:
    block = program.main_block(module)
    values: dict[SSAValue, Array] = dict(zip(block.args, inputs, strict=True))
    for op in block.ops:
        match op:
            case nn.WeightOp():
                values[op.result] = weights.of(op)
            case nn.TensorOp():
                values[op.result] = op.to_host()(*(values[x] for x in op.operands))
            case lt.NestOp():
                values.update(zip(op.outputs, run_nest(op, values), strict=True))
            case lt.JoinOp():  # a nest leaves zeros where it writes nothing
                first, *others = (values[x].copy() for x in op.parts)
                for part in filter(None, map(lt.written_part, op.parts[1:])):  # an argument's rest
                    first.reshape(-1, part.period)[:, part.start : part.stop] = 0
                bits = np.bitwise_or.reduce([x.view(np.uint8) for x in (first, *others)])
                values[op.result] = bits.view(first.dtype)
            case accel.JoinOp():
                whole = np.concatenate([values[x].ravel() for x in op.parts])
                values[op.result] = whole.reshape(shape_of(op.result))
            case accel.MoveOp():
                values[op.result] = values[op.source]
            case ReturnOp():
                break
            case _:
                raise Error(f"the interpreter does not know {op.name}")
    return [values[x] for x in program.returned(block)]
