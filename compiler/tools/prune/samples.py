"""Reads a data file for a model, and divides it between calibration and reward."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import prod
from pathlib import Path

import numpy as np

from accc.frontend.onnx.file import format_name
from accc.runtime.artifact import TensorSpec
from accc.runtime.data import Data, read_data
from accc.runtime.errors import Error
from accc.runtime.integers import ceil_div
from accc.tools.prune.execution import fixed_batch
from accc.tools.prune.layers import Layer
from accc.tools.prune.network import Network

_REWARD_SAMPLES, _CALIBRATION_SAMPLES, _HELD_OUT_SAMPLES = 256, 1024, 64
# The refit holds about two layers' inputs for all calibration and held-out samples.
_CALIBRATION_BYTES = 2 << 30


@dataclass(frozen=True)
class Division:
    """Nothing is fitted to the samples `rewarded`, of which `held_out` choose the ridges.

    Recovery trains on all the `others`. The first of them are for `calibration`.
    """

    rewarded: Data
    held_out: Data
    others: Data
    calibration: Data


def read_samples(path: Path, network: Network) -> Data:
    """Dimensions that the model leaves open are the data's."""
    declared = {}
    for value in network.shell.graph.input:
        sizes = [dim.dim_value for dim in value.type.tensor_type.shape.dim]
        declared[value.name] = sizes, format_name(value.type.tensor_type.elem_type)
    if not all(sizes and all(sizes[1:]) for sizes, _ in declared.values()):
        for name, array in read_data(path, network.inputs).inputs.items():
            sizes = declared[name][0]
            sizes += [0] * (0 if sizes else array.ndim)
            found = array.shape[::-1] + (1,) * len(sizes)
            sizes[1:] = [size or found[len(sizes) - 1 - i] for i, size in enumerate(sizes)][1:]
    batch = fixed_batch(network) or 1
    specs = [TensorSpec(k, (batch, *sizes[1:]), dtype) for k, (sizes, dtype) in declared.items()]
    data = read_data(path, specs, defaults=network.defaults)
    if batch > 1 and any(data.inputs[spec.name].ndim > len(spec.shape) for spec in specs):
        raise Error(f"pruning needs a batch axis in the model, and single samples in {path}")
    return Data({s.name: data.inputs[s.name].reshape(-1, *s.shape[1:]) for s in specs}, data.labels)


def room_for_samples(network: Network, layers: Sequence[Layer]) -> int:
    """How many a refit of these layers may hold."""
    widest = max(prod(layer.input_shape) for layer in layers) // network.batch
    return max(_CALIBRATION_BYTES // (8 * widest + 1), 16)


def divide(data: Data, network: Network, layers: Sequence[Layer], rewarded: int | None) -> Division:
    """It is the same for every seed."""
    rewarded = rewarded or min(_REWARD_SAMPLES, ceil_div(len(data), 4))
    if rewarded >= len(data):
        raise Error(
            f"the data has {len(data)} samples, and {rewarded} go to the reward, which leaves "
            "none for calibration; give more samples, or lower --reward-samples"
        )
    room = room_for_samples(network, layers)
    held_out = min(_HELD_OUT_SAMPLES, rewarded, room // 4)
    most = min(room - held_out, _CALIBRATION_SAMPLES)
    order = np.random.default_rng(0).permutation(len(data))  # files are often sorted by class
    others = data[order[rewarded:]]
    return Division(data[order[:rewarded]], data[order[:held_out]], others, others[:most])
