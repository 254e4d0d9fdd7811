"""Writes model.mlir: a function for each nest, one that calls them, and the weights."""

import json

from xdsl.dialects.builtin import ModuleOp
from xdsl.dialects.func import ReturnOp
from xdsl.ir import Block, SSAValue
from xdsl.utils.exceptions import PassFailedException

from accc.backends.emitted import Emitted, index_check
from accc.backends.mlir.nest import NestPrinter, reinterpreted
from accc.backends.mlir.writer import Writer, quoted
from accc.backends.storage import storage_of
from accc.dialects import accel, nn, program
from accc.dialects import looptree as lt
from accc.dialects.attributes import format_of, shape_of
from accc.dialects.weights import Weights
from accc.runtime.artifact import PLAN
from accc.runtime.mlir.lowering import ENTRY, MODEL, PIPELINE, TAKE_FAULT, memref_type
from accc.targets import Target
from accc.targets.mlir.settings import MlirSettings

# A resource starts with its alignment: 64, as a little-endian 32-bit number.
_ALIGNMENT = "40000000"

_FAULT_FUNCTIONS = f"""
// The first layer in which a gather's index was out of range, or -1. Taking it resets it.
memref.global "private" @fault : memref<i32> = dense<-1>

func.func private @report_fault(%layer: i32) {{
  %word = memref.get_global @fault : memref<i32>
  %before = memref.load %word[] : memref<i32>
  %first = arith.minui %before, %layer : i32
  memref.store %first, %word[] : memref<i32>
  return
}}

func.func @{TAKE_FAULT}() -> i32 attributes {{llvm.emit_c_interface}} {{
  %word = memref.get_global @fault : memref<i32>
  %layer = memref.load %word[] : memref<i32>
  %none = arith.constant -1 : i32
  memref.store %none, %word[] : memref<i32>
  return %layer : i32
}}"""


def emit(module: ModuleOp, target: Target[MlirSettings], weights: Weights) -> Emitted:
    block = program.main_block(module)
    entry = _Entry(block, weights)
    lines = [
        f"// From accc. @{ENTRY} takes the inputs, and then room for the outputs. To lower it:",
        f"//   mlir-opt --pass-pipeline='{PIPELINE}'",
        "",
        *entry.globals,
        *entry.functions,
    ]
    faults = {i: error for i, nest in enumerate(entry.names) if (error := index_check(nest))}
    lines += [_FAULT_FUNCTIONS] * bool(faults)
    if entry.resources:
        blobs = ",\n".join(entry.resources)
        lines += ["{-#", "dialect_resources: { builtin: {", blobs, "} }", "#-}"]
    layers = {
        op: {"function": name, "reason": "exported as loops"} for op, name in entry.names.items()
    }
    files: dict[str, str | bytes] = {MODEL: "\n".join([*lines, ""])}
    files |= {PLAN: json.dumps({"faults": faults})} if faults else {}
    return Emitted(files, layers=dict(layers.items()), weights={})


def _type(tensor: SSAValue) -> str:
    return memref_type(shape_of(tensor), format_of(tensor))


class _Entry:
    """The function that allocates each tensor for its lifetime, and calls the nests in order."""

    def __init__(self, block: Block, weights: Weights) -> None:
        self.globals: list[str] = []
        self.functions: list[str] = []
        self.resources: list[str] = []
        self.names: dict[lt.NestOp, str] = {}
        self._w = w = Writer()
        inputs = [(x, w.name("input")) for x in list[SSAValue](block.args)]
        outputs = [(x, w.name("output")) for x in program.returned(block)]
        # Where the elements of each tensor lie, and the type of that memref.
        self._homes = {x: (name, _type(x)) for x, name in inputs}
        for x, name in outputs:
            if isinstance(storage_of(x).owner, lt.NestOp):
                self._homes.setdefault(storage_of(x), (name, _type(x)))

        last_use = {storage_of(x): op for op in block.ops for x in accel.tensors_read(op)}
        allocated: list[SSAValue] = []
        for op in block.ops:
            if isinstance(op, nn.WeightOp):
                self._weight(op, weights)
            elif isinstance(op, lt.NestOp):
                for x in (x for x in op.outputs if x not in self._homes):
                    self._homes[x] = w.define(f"memref.alloc() : {_type(x)}"), _type(x)
                    allocated.append(x)
                self._call(op)
                for x in [x for x in allocated if last_use.get(x, op) is op]:
                    w.line(f"memref.dealloc {self._homes[x][0]} : {_type(x)}")
                    allocated.remove(x)
            elif not isinstance(op, nn.ReshapeOp | ReturnOp):
                raise PassFailedException(f"the mlir target prints nests, not {op.name}")
        for x, name in outputs:
            if (source := self._memref(x)) != name:
                w.line(f"memref.copy {source}, {name} : {_type(x)} to {_type(x)}")

        function = block.parent_op()
        assert function is not None
        keys = (program.INPUTS, program.OUTPUTS)
        labels = [x for key in keys for x in program.from_attribute(function.attributes[key])]
        parameters = ", ".join(
            f"{name}: {_type(x)} loc({quoted(label)})"
            for (x, name), label in zip(inputs + outputs, labels, strict=True)
        )
        head = f"func.func @{ENTRY}({parameters}) attributes {{llvm.emit_c_interface}} {{"
        self.functions[:0] = ["", head, *w.lines, "  return", "}"]

    def _memref(self, tensor: SSAValue) -> str:
        home = self._homes[storage_of(tensor)]
        return reinterpreted(self._w, *home, shape_of(tensor), format_of(tensor))

    def _weight(self, op: nn.WeightOp, weights: Weights) -> None:
        array, name = weights.of(op), f"w{len(self.globals)}"
        type, value = memref_type([array.size], array.dtype.name), f"dense_resource<{name}>"
        if array.dtype == bool:  # the versions of upstream disagree on how flags are packed
            value = f"dense<{str(array.ravel().tolist()).lower()}>"
        else:
            self.resources.append(f'  {name}: "0x{_ALIGNMENT}{array.tobytes().hex()}"')
        self.globals.append(f'memref.global "private" constant @{name} : {type} = {value}')
        self._homes[op.result] = self._w.define(f"memref.get_global @{name} : {type}", name), type

    def _call(self, nest: lt.NestOp) -> None:
        printer = NestPrinter(nest, len(self.names))
        self.names[nest] = name = f"layer{len(self.names)}"
        nodes = ", ".join(map(quoted, program.node_names(nest)))
        parameters = ", ".join(f"{x}: {type}" for x, type in printer.parameters.items())
        self.functions += ["", f"// {nodes}", f"func.func private @{name}({parameters}) {{"]
        self.functions += [*printer.lines, "  return", f"}} loc(fused[{nodes}])"]
        arguments = ", ".join(map(self._memref, nest.tensors))
        types = ", ".join(printer.parameters.values())
        self._w.line(f"call @{name}({arguments}) : ({types}) -> ()")
