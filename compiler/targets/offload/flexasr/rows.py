"""Layer norm, pooling and attention: what FlexASR's global buffer does by itself."""

from collections import abc
from math import prod
from typing import ClassVar

from accc.runtime.ila.datapath import WORD, dense, select
from accc.runtime.ila.language import Pad, Tile, Vector
from accc.runtime.offload.flexasr import layout, units
from accc.scheduling.cosma import Option
from accc.targets.distribution import Distribution
from accc.targets.offload.flexasr import common
from accc.targets.offload.flexasr.common import MOST_VECTORS, ONE, STEPS, FlexasrMapping, Region
from accc.targets.offload.mapping import Driver, Layer, Placement, arranged, part
from accc.targets.offload.tiles import Loops

_MOST_STEPS = (1 << 16) - 1
_SECOND_SMALL_REGION = 256  # the first holds up to 255 vectors
_LARGEST_EPSILON = 1e-3
_SHARE_BIAS = 3  # holds a softmax's values up to 1.9


def _small(vector: int, columns: int) -> Tile:
    return dense("small", "uint8", vector * WORD, columns)


class _RowMapping(FlexasrMapping):
    """It takes as many rows at a time as the workspace holds, in multiples of its `_unit`."""

    @staticmethod
    def _unit(layer: Layer) -> int:
        return STEPS

    def _most(self, layer: Layer, placement: Placement) -> int:
        unit = self._unit(layer)
        return min(placement.space // layer["columns"], _MOST_STEPS) // unit * unit

    def tile(self, layer: Layer, placement: Placement) -> Loops:
        return common.row_loops(layer["rows"], self._most(layer, placement))

    def _spans(self, layer: Layer, driver: Driver) -> list[range]:
        most = self._most(layer, driver.placement)
        return common.row_tiles(driver, layer["rows"], most, self._unit(layer))


class LayerNorm(_RowMapping):
    operation: ClassVar[str] = "layer_norm"
    multiples: ClassVar[abc.Mapping[str, int]] = {"columns": WORD}
    limits: ClassVar[abc.Mapping[str, int]] = {"columns": MOST_VECTORS * WORD}

    def refusal(self, layer: Layer) -> str | None:
        if float(layer.options["epsilon"]) > _LARGEST_EPSILON:
            return f"its norm has no epsilon, so one above {_LARGEST_EPSILON} is refused"
        fits = STEPS * layer["columns"] <= self.buffer_bytes
        return None if fits else "its global buffer is too small"

    @staticmethod
    def _held(layer: Layer) -> int:
        """The data's bias in the register. A norm ignores its input's scale, so this one is chosen
        to keep the squares of a vector, and of a row, inside their sums."""
        return 3 if layer["columns"] <= 1024 else 2

    def numbers(self, layer: Layer, ranges: abc.Sequence[Distribution]) -> abc.Sequence[str]:
        """The result shares the input's register, so gamma and beta are scaled to suit it."""
        x, gamma, beta, y = map(common.covering, ranges)
        y = max(y, gamma - 4)
        scale = y - self._held(layer)
        return common.spelled(x, *(common.clipped(b - scale) + scale for b in (gamma, beta)), y)

    def _biases(self, layer: Layer) -> tuple[int, int, int]:
        _, gamma, beta, y = common.biases_of(layer)
        held = self._held(layer)
        return held, gamma - y + held, beta - y + held

    def pareto_set(self, layer: Layer) -> abc.Sequence[Option]:
        columns = layer["columns"]
        return [Option(frozenset(), STEPS * columns, 2 * columns * (layer["rows"] + 1))]

    def lower(self, layer: Layer, driver: Driver) -> None:
        (x, gamma, beta), columns = driver.operands, layer["columns"]
        region, biases = Region(driver.placement.workspace, columns), self._biases(layer)
        driver.write(_small(0, columns), gamma)
        driver.write(_small(_SECOND_SMALL_REGION, columns), beta)
        beta_base = {f"base{layout.BETA_REGION}": _SECOND_SMALL_REGION}
        common.configure(driver, layout.SMALL_REGIONS, None, **beta_base)
        common.set_regions(driver, region)
        fields = {"vectors1": columns // WORD, **dict(zip(("b1", "b4", "b3"), biases, strict=True))}
        for rows in self._spans(layer, driver):
            region.send(driver, part(x, rows))
            common.start(driver, layout.NORM, steps1=len(rows), **fields)
            region.receive(driver, part(driver.result, rows))

    def specify(self, layer: Layer, driver: Driver) -> None:
        (x, *factors), (rows, columns) = driver.operands, layer.result
        axes = (rows, 0, 1), (columns // WORD, 1, WORD), (WORD, 1, 1)
        gamma, beta = (arranged(v, ONE, (columns // WORD, 0, WORD), (WORD, 0, 1)) for v in factors)
        y = units.normalised(arranged(x, *axes), gamma, beta, columns, self._biases(layer))
        driver.write(arranged(driver.result, *axes), y)

    def examples(self) -> abc.Sequence[Layer]:
        numbers = common.spelled(4, 3, 2, 5)
        return [Layer("layer_norm", ((2, 32), (32,), (32,)), {"epsilon": "0"}, numbers)]


def _larger(a: Vector, b: Vector) -> Vector:
    """Of two bytes, by sign and magnitude. Zero comes out with a plus sign."""
    keys = [select(x >= 128, 128 - x, x) for x in (a.cast("int16"), b.cast("int16"))]
    key = keys[0].max(keys[1])
    return select(key < 0, 128 - key, key).cast("uint8")


class PoolRows(_RowMapping):
    """Each round halves the rows in place, so only the last one's results leave the chip."""

    operation: ClassVar[str] = "pool_rows"
    multiples: ClassVar[abc.Mapping[str, int]] = {"columns": WORD}
    limits: ClassVar[abc.Mapping[str, int]] = {"columns": 1024}

    @staticmethod
    def _unit(layer: Layer) -> int:
        return int(max(STEPS, 1 << layer.options["rounds"]))

    def refusal(self, layer: Layer) -> str | None:
        unit = self._unit(layer)
        fits = unit <= _MOST_STEPS and unit * layer["columns"] <= self.buffer_bytes
        return None if fits else "one window does not fit in its global buffer"

    def numbers(self, layer: Layer, ranges: abc.Sequence[Distribution]) -> abc.Sequence[str]:
        return common.spelled(common.covering(ranges[0])) * 2

    def pareto_set(self, layer: Layer) -> abc.Sequence[Option]:
        traffic = prod(layer.shapes[0]) + prod(layer.result)
        return [Option(frozenset(), self._unit(layer) * layer["columns"], traffic)]

    def lower(self, layer: Layer, driver: Driver) -> None:
        region, rounds = (
            Region(driver.placement.workspace, layer["columns"]),
            layer.options["rounds"],
        )
        mode = units.MAX if layer.options["function"] == "max" else units.MEAN
        common.set_regions(driver, region)
        for rows in self._spans(layer, driver):
            region.send(driver, part(driver.operands[0], rows))
            for done in range(rounds):
                sizes = {"vectors1": region.columns // WORD, "steps1": len(rows) >> done}
                common.start(driver, layout.REDUCE, mode=mode, **sizes)
            region.receive(
                driver, part(driver.result, range(rows.start >> rounds, rows.stop >> rounds))
            )

    def specify(self, layer: Layer, driver: Driver) -> None:
        x, (rows, columns) = driver.operands[0], layer.shapes[0]
        for _ in range(layer.options["rounds"]):
            a, b = (part(x, range(first, rows, 2)) for first in (0, 1))
            largest = layer.options["function"] == "max"
            rows //= 2
            x = driver.hold(
                _larger(a, b) if largest else units.combined(units.MEAN, a, b), rows, columns
            )
        driver.write(driver.result, x)

    def examples(self) -> abc.Sequence[Layer]:
        return [
            Layer(
                "pool_rows",
                ((rows, 16),),
                {"function": function, "rounds": rounds},
                common.spelled(3, 3),
            )
            for function, rows, rounds in (("max", 2, 1), ("mean", 8, 2))
        ]


class Attention(FlexasrMapping):
    operation: ClassVar[str] = "attention"
    multiples: ClassVar[abc.Mapping[str, int]] = {"columns": WORD}
    limits: ClassVar[abc.Mapping[str, int]] = {"columns": MOST_VECTORS * WORD, "steps": 1024}

    def refusal(self, layer: Layer) -> str | None:
        fits = common.region_bytes(*layer.shapes[1]) <= self.buffer_bytes
        return None if fits else "what is attended to does not fit in its global buffer"

    def numbers(self, layer: Layer, ranges: abc.Sequence[Distribution]) -> abc.Sequence[str]:
        return common.spelled(*(common.clipped(common.covering(values)) for values in ranges))

    def pareto_set(self, layer: Layer) -> abc.Sequence[Option]:
        space = common.region_bytes(*layer.shapes[1])
        return [Option(frozenset(), space, space + 2 * prod(layer.result))]

    def lower(self, layer: Layer, driver: Driver) -> None:
        (queries, memory), (steps, columns) = driver.operands, layer.shapes[1]
        b_query, b_memory, b_result = common.biases_of(layer)
        region = Region(driver.placement.workspace, columns)
        region.send_blocks(driver, memory)
        common.set_regions(driver, region)
        scratch = {f"base{layout.SOFTMAX_REGION}": _SECOND_SMALL_REGION}
        common.configure(driver, layout.SMALL_REGIONS, None, **scratch)
        fields = {"b1": b_memory, "b2": b_query, "b3": _SHARE_BIAS, "b4": b_result}
        for query in range(layer["queries"]):
            driver.write(_small(0, columns), part(queries, query))
            sizes = {"vectors1": columns // WORD, "steps1": steps + -steps % STEPS}
            common.start(driver, layout.ATTENTION, **sizes, **fields)
            driver.write(part(driver.result, query), _small(0, columns))

    def specify(self, layer: Layer, driver: Driver) -> None:
        (queries, memory), (steps, columns) = driver.operands, layer.shapes[1]
        b_query, b_memory, b_result = common.biases_of(layer)
        spare, time = -steps % STEPS, (0, 1, 2)
        padded = driver.hold(Pad(memory, (0, 0), (spare, 0), 0), steps + spare, columns)
        # Timesteps are grouped as the unit groups them, or Z3 would have to reorder a maximum.
        blocks = ((steps + spare) // STEPS, 0, STEPS), (4, 0, 4), (4, 0, 1)
        rows = arranged(padded, *blocks, (columns // WORD, 1, WORD), (WORD, 1, 1))
        vector = ONE, ONE, ONE, (columns // WORD, 0, WORD), (WORD, 0, 1)
        for query in range(layer["queries"]):
            q, y = (arranged(part(x, query), *vector) for x in (queries, driver.result))
            scores = units.scores(rows, q, (3, 4), b_memory + b_query)
            shares = units.softmax(scores, time, _SHARE_BIAS)
            driver.write(y, units.weighted(rows, shares, time, b_memory + _SHARE_BIAS, b_result))

    def examples(self) -> abc.Sequence[Layer]:
        return [Layer("attention", ((1, 16), (3, 16)), {}, common.spelled(2, 3, 3))]
