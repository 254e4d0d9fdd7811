"""Guards that keep a lossy program from giving a wrong answer in silence."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from accc.runtime.artifact import TensorSpec
from accc.runtime.errors import Error
from accc.runtime.formats import Array

# The share of an input's norm that clipping may take, and of a layer's results that may saturate.
_CLIPPED, _SATURATED = 0.1, 0.03
_FEW_SATURATED = 4


class GuessedScales:
    """Refuses data that do not suit scales which came from seeded inputs, not from --calibrate.

    `inputs` gives each the least and the most for its largest magnitude. `layers` gives, by the
    number of a layer, its name and the codes that mean saturation.
    """

    def __init__(self, guessed: Mapping[str, Any]) -> None:
        self._inputs: Mapping[str, Sequence[float]] = guessed["inputs"]
        self._layers = {int(number): layer for number, layer in guessed["layers"].items()}

    def check_input(self, spec: TensorSpec, stack: Array) -> None:
        if spec.name not in self._inputs:
            return
        least, most = self._inputs[spec.name]
        for run in stack:
            sizes = np.abs(np.asarray(run, np.float64)).ravel()
            largest = sizes.max()
            clipped = np.linalg.norm(np.maximum(sizes - most, 0))
            if (
                0 < largest < least
                or np.isinf(largest)
                or clipped > _CLIPPED * np.linalg.norm(sizes)
            ):
                raise _unsuited(
                    f"the input {spec.name!r} reaches {largest:.3g}, and they suit one that "
                    f"reaches {least:.2g} to {most:.2g}"
                )

    def check_layer(self, number: int, codes: Array) -> None:
        if layer := self._layers.get(number):
            count = sum(np.count_nonzero(codes == code) for code in layer["saturated"])
            if count > _FEW_SATURATED + _SATURATED * codes.size:
                raise _unsuited(
                    f"{count / codes.size:.0%} of the results of {layer['name']!r} saturate"
                )


def _unsuited(evidence: str) -> Error:
    return Error(
        f"the program's scales were guessed from random inputs, and do not suit these: {evidence}; "
        "compile it with --calibrate DATA.npz"
    )
