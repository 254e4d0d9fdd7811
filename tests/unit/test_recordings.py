"""The models of VTA and FlexASR against what their designers' own code gave."""

import json

import numpy as np
import pytest
from support import data_file

from accc.runtime.ila import language as ila
from accc.runtime.ila.datapath import dense
from accc.runtime.ila.machine import Machine
from accc.runtime.ila.replay import replay
from accc.runtime.ila.traces import read_trace
from accc.runtime.offload.flexasr import flexasr, numbers, units
from accc.runtime.offload.vta import FIELDS, vta

FLEXASR = (
    *("attention", "layernorm", "linear_256x64", "linear_32x64", "linear_32x64_saturating"),
    *("lstm_64x64", "maxpool", "meanpool"),
)


def stored(model):
    return ila.from_json(json.loads(json.dumps(ila.to_json(model))))


def test_every_vta_program():
    outcome = replay(stored(vta()), read_trace(data_file("ila/vta_programs.json")))
    assert (outcome.cases, outcome.checked_bytes, outcome.difference) == (14, 14 * 2048, None)


def test_vta_fields_lie_where_the_compiled_header_has_them():
    layouts = json.loads(data_file("ila/vta_programs.json").read_text())["field_layout_lsb_width"]
    recorded = {tuple(bits) for layout in layouts.values() for bits in layout.values()}
    assert set(FIELDS.values()) == recorded


@pytest.mark.parametrize("name", FLEXASR)
def test_every_flexasr_trace(name):
    outcome = replay(stored(flexasr()), read_trace(data_file(f"ila/flexasr/{name}.csv")))
    assert outcome.checked_bytes > 0
    assert outcome.difference is None


@pytest.fixture(scope="module")
def tables():
    return np.load(data_file("ila/flexasr_numerics.npz"))


@pytest.fixture(scope="module")
def machine():
    return Machine(flexasr())


def by_value(table):
    """From the order of bit patterns to that of signed values."""
    return np.roll(table, len(table) // 2)


def test_the_conversions(tables, machine):
    integers = machine.table("integer", ()).astype(np.int64)
    assert np.array_equal(np.multiply.outer(integers, integers), tables["product"])
    for bias, expected in enumerate(tables["from_fixed"]):
        assert np.array_equal(integers << bias, tables["to_fixed"][bias])
        assert np.array_equal(by_value(machine.table("encode", (bias,))), expected)


def test_the_piecewise_linear_functions(tables, machine):
    for name in ("sigmoid", "tanh"):
        assert np.array_equal(by_value(machine.table(name, ())), tables[f"{name}_delta"].cumsum())
    roots = machine.table(numbers.INVERSE_SQRT.name, ())[: 1 << 19]
    assert np.array_equal(roots, tables["inv_sqrt_delta"].cumsum())


@pytest.mark.parametrize(("mode", "name"), [(0, "pair_max"), (1, "pair_mean"), (2, "pair_add")])
def test_the_reductions(tables, machine, mode, name):
    machine.view(dense("small", "uint8", 0, 256))[:] = np.arange(256)
    a, b = dense("small", "uint8", 0, 256, 1), dense("small", "uint8", 0, 1, 256)
    machine.perform(
        ila.Write(out := dense("large", "uint8", 0, 256, 256), units.combined(mode, a, b))
    )
    assert np.array_equal(machine.view(out)[0], tables[name])
