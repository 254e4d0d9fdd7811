import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st
from xdsl.parser import Parser

from accc.backends.cfamily import scalars
from accc.dialects.index import Division, Index, flatten, unflatten
from accc.dialects.looptree.attributes import AccessAttr
from accc.dialects.text import new_context

EXTENTS = {"a": 7, "b": 4, "c": 12}
GRID = dict(zip(EXTENTS, np.ix_(*map(range, EXTENTS.values())), strict=True))

indices = st.recursive(
    st.sampled_from(list(EXTENTS)).map(Index.of) | st.integers(-9, 9).map(Index.of),
    lambda inner: (
        st.builds(Index.__add__, inner, inner)
        | st.builds(Index.__mul__, inner, st.sampled_from([-3, -1, 2, 4, 8, 12]))
        | st.builds(Division, st.sampled_from(["floordiv", "mod"]), inner, st.integers(1, 16)).map(
            Index.of
        )
    ),
)


@settings(max_examples=500)
@given(indices, indices)
def test_substitution_keeps_every_value_and_its_range(index, value):
    simplified = index.substitute({"a": value}, EXTENTS)
    expected = index.evaluate({**GRID, "a": value.evaluate(GRID)})
    assert np.all(simplified.evaluate(GRID) == expected)
    low, high = simplified.range(EXTENTS)
    assert low <= np.min(expected) and np.max(expected) <= high


@given(indices)
def test_text_round_trips(index):
    assert AccessAttr.parse_bare(Parser(new_context(), f"[{index}]")) == (index,)


class Truncating(int):
    """An integer that divides as C does."""

    def __truediv__(self, other):
        assert self >= 0
        return Truncating(self // other)

    def __mod__(self, other):
        assert self >= 0
        return Truncating(int(self) % other)


for name in ("add", "radd", "sub", "rsub", "mul"):
    method = getattr(int, f"__{name}__")
    setattr(Truncating, f"__{name}__", lambda a, b, method=method: Truncating(method(a, b)))


@given(indices, st.tuples(*(st.integers(0, n - 1) for n in EXTENTS.values())))
def test_c_never_divides_a_negative_number(index, point):
    index, values = index.substitute({}, EXTENTS), dict(zip(EXTENTS, point, strict=True))
    names = {name: Truncating(value) for name, value in values.items()}
    assert eval(scalars.index(index, EXTENTS), names) == index.evaluate(values)


def test_digits_recombine():
    extents, shape = {"i": 2 * 3 * 5 * 7}, [2, 3, 5, 7]
    assert flatten(unflatten(Index.of("i"), shape, extents), shape, extents) == Index.of("i")
