"""Lowers model.mlir with upstream's Python bindings, and calls it in their JIT."""

import ctypes
from collections.abc import Sequence
from typing import Any

import numpy as np

from accc.runtime.artifact import PLAN, Artifact
from accc.runtime.errors import Error, UnavailableError
from accc.runtime.formats import Array, numpy_type
from accc.runtime.mlir.lowering import ENTRY, MODEL, PIPELINE, TAKE_FAULT, memref_type
from accc.runtime.session import Session


class MlirSession(Session):
    def __init__(self, artifact: Artifact) -> None:
        super().__init__(artifact)
        path = artifact.path(MODEL)
        self._faults = artifact.json(PLAN)["faults"] if PLAN in artifact.manifest["files"] else {}
        try:
            from mlir import ir
            from mlir.execution_engine import ExecutionEngine
            from mlir.passmanager import PassManager
        except ImportError as error:
            raise UnavailableError(
                f"running {path} needs upstream MLIR's Python bindings; "
                "install mlir-python-bindings from conda-forge"
            ) from error
        types = ", ".join(memref_type(x.shape, x.dtype) for x in (*self._inputs, *self._outputs))
        with ir.Context():
            try:
                module = ir.Module.parse(path.read_text("utf-8-sig"))
                # The file may be edited, and a call with other types would overrun memory.
                entry = ir.SymbolTable(module.operation)[ENTRY]
                if str(entry.attributes["function_type"]) != f"({types}) -> ()":
                    raise Error(f"in {path}, @{ENTRY} must take ({types}) and return nothing")
                PassManager.parse(PIPELINE).run(module.operation)
                self._engine = ExecutionEngine(module, opt_level=2)
                self._function = self._engine.lookup(ENTRY)
            except (ir.MLIRError, RuntimeError) as error:
                raise Error(f"upstream MLIR cannot compile {path}: {error}") from error

    def _run_stacks(self, inputs: Sequence[Array], runs: int) -> list[Array]:
        outputs = [np.empty((runs, *x.shape), numpy_type(x.dtype)) for x in self._outputs]
        for run in range(runs):
            arrays = [np.require(x[run, ...], None, ["C", "A"]) for x in (*inputs, *outputs)]
            pointers = [ctypes.pointer(_descriptor(x)) for x in arrays]
            self._function((ctypes.c_void_p * len(arrays))(*map(ctypes.addressof, pointers)))
            if self._faults:
                self._engine.invoke(TAKE_FAULT, layer := (ctypes.c_int32 * 1)())
                if layer[0] >= 0:
                    raise Error(self._faults[str(layer[0])])
        return outputs


def _descriptor(array: Array) -> Any:
    """A ranked memref: two pointers, an offset, the sizes and the strides."""
    strides = (stride // array.itemsize for stride in array.strides)
    fields = [array.ctypes.data, array.ctypes.data, 0, *array.shape, *strides]
    return (ctypes.c_ssize_t * len(fields))(*fields)


SESSION = MlirSession
