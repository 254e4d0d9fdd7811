"""What differs between the layers of one engine, as a table with a row of integers for each.

The engine is built once, so a column that varies is an argument of its kernels. A column that is
the same in every row is built into the hardware.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from xdsl.utils.exceptions import PassFailedException

from accc.dialects.attributes import format_of
from accc.dialects.index import Index
from accc.dialects.looptree.operator import Access, Operator
from accc.runtime.formats import INTEGERS, parse_number, width
from accc.runtime.integers import ceil_div
from accc.runtime.scalar import Body, Step
from accc.targets.fpga.addresses import ONE, Form, as_quotients, bounded_axes, offset_of
from accc.targets.fpga.engine_nest import is_per_column

# Literals in these formats may differ between layers that share an epilogue.
_LIFTED = ("float32", *INTEGERS)


@dataclass(frozen=True)
class Port:
    """One of the epilogue's ways to DDR. Its `kind` says what it reads or writes for a word.

    That is "full", an element for each result; "column", the same for all rows of a tile; "row",
    one element; or "out".
    """

    kind: str
    format: str
    number: int

    @property
    def name(self) -> str:
        return f"{self.kind}_{self.format}" + (f"_{self.number}" if self.number else "")


@dataclass(frozen=True)
class Epilogue:
    """A body whose liftable literals are blank, and the ports of its operands and its result."""

    body: Body
    ports: tuple[Port, ...]
    out: Port


def epilogue_of(product: Operator) -> Epilogue:
    ports: list[Port] = []
    for extra in product.epilogue_operands:
        kind = "column" if is_per_column(extra) else "full" if "n" in extra.dims else "row"
        taken = sum((port.kind, port.format) == (kind, extra.format) for port in ports)
        ports.append(Port(kind, extra.format, taken))
    steps = (replace(x, literal="") if is_lifted(x) else x for x in product.body.steps)
    out = Port("out", format_of(product.result_type), 0)
    return Epilogue(replace(product.body, steps=tuple(steps)), tuple(ports), out)


def is_lifted(step: Step) -> bool:
    return step.function == "literal" and step.format in _LIFTED


def _bits(text: str, format: str) -> list[int]:
    """A number as one 32-bit integer, or as its low and its high half."""
    value = np.array([parse_number(text)], format)
    return [int(x) for x in (value.view(np.int32) if width(format) >= 4 else value)]


def _form(index: Index) -> Form:
    if (form := as_quotients(index)) is None:
        raise PassFailedException(f"the engine cannot compute the index {index}")
    return form


def _address_columns(group: str, forms: Mapping[str, Form]) -> dict[str, int]:
    """Forms are sums over a dimension `m` and its quotients `m1`, `m2`..., which a group shares."""
    row: dict[str, int] = {}
    names = {ONE: ""}
    for dim in "gmnk":
        divisors = sorted({d for form in forms.values() for name, d in form if name == dim} - {1})
        names[dim, 1] = dim
        for position, divisor in enumerate(divisors, 1):
            name = names[dim, divisor] = f"{dim}{position}"
            shift = (divisor - 1).bit_length()
            row[f"{group}_{name}_magic"] = ceil_div(1 << 31 + shift, divisor)
            row[f"{group}_{name}_shift"] = shift
    for label, form in forms.items():
        for key, weight in form.items():
            row[f"{label}_start" if key == ONE else f"{label}_per_{names[key]}"] = weight
    return row


def _operand_columns(name: str, access: Access, product: Operator, lanes: int) -> dict[str, int]:
    pads = bounded_axes(access.indices[:-1], access.shape[:-1], product.extents)
    forms = {name: _form(offset_of(access.indices, access.shape))}
    forms |= {f"{name}_pad{i}": _form(index) for i, (index, _) in enumerate(pads)}
    # Only the last axis may change within a word, and it must count up from a word's start.
    channel = _form(access.indices[-1])
    others = [*map(_form, access.indices[:-1]), {k: w for k, w in channel.items() if k != ("k", 1)}]
    steady = all(d % lanes == 0 for form in others for dim, d in form if dim == "k")
    if access.lookups or not steady or (lanes > 1 and channel.get(("k", 1)) != 1):
        raise PassFailedException(f"the engine cannot read {name} in words of {lanes} along k")
    if access.shape[-1] % lanes:
        forms[f"{name}_excess"] = _form(access.indices[-1] + lanes - access.shape[-1])
    row = _address_columns(name, forms)
    row |= {f"{name}_pad{i}_last": size - 1 for i, (_, size) in enumerate(pads)}
    row[f"{name}_fill"] = _bits(access.fill or "0", access.format)[0]
    if access.format != "float32":
        row[f"{name}_mask"] = 255 if access.format == "uint8" else -1
    return row


class LayerTable:
    """The addresses and epilogues of the products that one engine computes."""

    def __init__(self, products: Sequence[Operator], lanes: int) -> None:
        own = [epilogue_of(product) for product in products]
        self.epilogues = list(dict.fromkeys(own))
        self.ports = list(dict.fromkeys(x for each in own for x in (*each.ports, each.out)))
        self.rows = [self._row(x, each, lanes) for x, each in zip(products, own, strict=True)]
        self._members = {
            each: [i for i, x in enumerate(own) if x == each] for each in self.epilogues
        }
        self._products = products
        for number, epilogue in enumerate(self.epilogues):
            lifted = [i for i, x in enumerate(epilogue.body.steps) if is_lifted(x)]
            varying = [i for i in lifted if self.literal(epilogue, i) is None]
            for layer in self._members[epilogue]:
                self.rows[layer]["epilogue"] = number
                for slot, i in enumerate(varying):
                    step = products[layer].body.steps[i]
                    halves = zip(("", "_high"), _bits(step.literal, step.format), strict=False)
                    self.rows[layer] |= {f"constant{slot}{half}": x for half, x in halves}
        names = sorted({name for row in self.rows for name in row})
        self.columns = {name: [row.get(name, 0) for row in self.rows] for name in names}

    @staticmethod
    def _row(product: Operator, epilogue: Epilogue, lanes: int) -> dict[str, int]:
        row = _operand_columns("a", product.inputs[0], product, lanes)
        row |= _operand_columns("b", product.inputs[1], product, lanes)
        forms = {}
        ports = (*epilogue.ports, epilogue.out)
        for port, access in zip(ports, (*product.epilogue_operands, product.output), strict=True):
            form = forms[port.name] = _form(offset_of(access.indices, access.shape))
            along = {key: weight for key, weight in form.items() if key[0] == "n"}
            if access.fill is not None or along not in ({}, {("n", 1): 1}):
                raise PassFailedException("the engine's epilogue needs tensors with n last")
            form.pop(("n", 1), None)
            row[f"has_{port.name}"] = 1
        return row | _address_columns("store", forms)

    def literal(self, epilogue: Epilogue, step: int) -> str | None:
        """A literal's text, if all layers with this epilogue agree on it."""
        texts = {self._products[i].body.steps[step].literal for i in self._members[epilogue]}
        return texts.pop() if len(texts) == 1 else None

    def fixed(self, name: str) -> int | None:
        """The value of a column that is the same for all layers. A missing column is 0."""
        values = set(self.columns.get(name, [0]))
        return values.pop() if len(values) == 1 else None

    @property
    def multipliers(self) -> int:
        """Products of two variables in the address arithmetic."""
        varying = (name for name in self.columns if self.fixed(name) is None)
        return sum("_per_" in name or name.endswith("_magic") for name in varying)
