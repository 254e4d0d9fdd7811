"""Simulates calls one by one, before they have a schedule."""

from collections.abc import Sequence
from functools import cache

import numpy as np

from accc.dialects import nn
from accc.dialects.accel.calls import CallOp
from accc.dialects.nn.evaluation import Kernel
from accc.runtime.formats import Array
from accc.runtime.ila.language import Ila
from accc.runtime.ila.machine import Machine
from accc.runtime.offload.routine import Routine, with_host
from accc.targets.offload import accelerators
from accc.targets.offload.mapping import Driver, Layer, Placement


class CallSimulator:
    """Runs a mapping's commands, or with `specified` what it says that their result must be."""

    def __init__(self, found: accelerators.Accelerators, specified: bool = False) -> None:
        self._found, self._specified = found, specified
        self._routine = cache(self._build)

    def _build(self, name: str, layer: Layer) -> tuple[Ila, Routine]:
        accelerator = self._found[name]
        mapping = accelerator.mapping(layer.operation)
        assert mapping is not None
        if self._specified:
            mapping.specify(layer, driver := Driver(accelerator.ila, layer, Placement()))
        else:
            driver = accelerator.drive(layer)
        return with_host(accelerator.ila, driver.sizes), driver.routine()

    @accelerators.blaming_users()
    def run(self, name: str, layer: Layer, operands: Sequence[Array]) -> Array:
        """Operands and the result are codes, after an axis of samples that may have size 1."""
        model, routine = self._routine(name, layer)
        machine = Machine(model, max(map(len, operands)))
        routine.put(machine, operands)
        routine.run(machine)
        assert routine.result is not None
        return np.array(machine.view(routine.result))

    def kernel(self, op: nn.TensorOp) -> Kernel | None:
        """For an `Evaluator`, which cannot compute a call on codes by itself."""
        if not isinstance(op, CallOp) or op.numbers is None:
            return None
        name, layer = accelerators.mapping_of(op, self._found)[0], accelerators.layer_of(op)
        return lambda *operands: self.run(name, layer, [x[None] for x in operands])[0]
