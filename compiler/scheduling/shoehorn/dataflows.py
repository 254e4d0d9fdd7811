"""Dataflows: which dimensions of a product each axis of an array may take."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from accc.runtime.npu.hardware import AXES, INPUTS, OUTPUTS, WEIGHTS
from accc.runtime.npu.mapping import Product

_ROLES = "kcrspqn"
_ALL = " ".join(_ROLES)
_NAMED = {
    "ws": "c r s / k",
    "os": "n p q / k",
    "is": "c r s / n p q",
    "rs": "r! c k / p! k",
    "any": " / ".join([_ALL] * len(AXES)),
}


class Choice(NamedTuple):
    """What an axis may take. It takes as much as it can of those that are `forced`."""

    allowed: Sequence[str]
    forced: Sequence[str]


def parse_dataflow(text: str) -> list[Choice]:
    axes = [axis.split() for axis in _NAMED.get(text, text).split("/")]
    words = [word for axis in axes for word in axis]
    if not 1 < len(axes) <= len(AXES) or not all(re.fullmatch(f"[{_ROLES}]!?", x) for x in words):
        raise ValueError(
            f"expected one of {', '.join(_NAMED)}; or for each axis of the array some of "
            f'{_ALL}, as in "c r / k"'
        )
    return [Choice([x[0] for x in axis], [x[0] for x in axis if x[1:]]) for axis in axes]


def dims_by_role(product: Product) -> dict[str, list[str]]:
    """A convolution's names for the dimensions of any product. Groups count as output channels."""
    weights, outputs = product.used(WEIGHTS), product.used(OUTPUTS)
    sliding = {dim for axis in product.walks(INPUTS) if len(axis) > 1 for dim, _ in axis}
    terms = [dim for dim in product.dims if dim not in outputs]
    windows = [dim for dim in terms if dim in sliding]
    positions = [dim for dim in product.dims if dim in outputs - weights]
    return {
        "k": [dim for dim in product.dims if dim in outputs & weights],
        "c": [dim for dim in terms if dim not in sliding],
        "r": windows[:-1] or windows,
        "s": windows[-1:],
        "p": positions[-2:-1] or positions,
        "q": positions[-1:],
        "n": positions[:-2],
    }


def choices(product: Product, dataflow: str, sums_across: bool) -> list[Choice]:
    """In the product's own dimensions. Terms are spread only if the array `sums_across` its PEs."""
    roles, outputs = dims_by_role(product), product.used(OUTPUTS)

    def own(some: Sequence[str]) -> list[str]:
        dims = dict.fromkeys(dim for role in some for dim in roles[role])
        return [dim for dim in dims if sums_across or dim in outputs]

    return [Choice(own(axis.allowed), own(axis.forced)) for axis in parse_dataflow(dataflow)]
