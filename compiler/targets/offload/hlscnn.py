"""Convolutions on HLSCNN.

The host pads the input, since a border output would miss its first tap. It also adds the bias and
applies ReLU, since one register holds the bias of all filters.
"""

from collections import abc
from dataclasses import dataclass
from itertools import accumulate, product
from math import prod
from typing import Any, ClassVar

from xdsl.utils.exceptions import PassFailedException

from accc.runtime.formats import width
from accc.runtime.ila.datapath import WORD, dense, window
from accc.runtime.ila.language import Pad, Tile, Vector
from accc.runtime.integers import ceil_div, round_up
from accc.runtime.numbers import Fixed
from accc.runtime.numbers.spec import Spec, spell
from accc.runtime.offload import hlscnn
from accc.runtime.offload.hlscnn import BASE, BLOCK, SOC
from accc.runtime.offload.routine import HOST, geometry
from accc.scheduling import shoehorn
from accc.scheduling.cosma import Option
from accc.targets.distribution import Distribution
from accc.targets.offload import tiles
from accc.targets.offload.mapping import (
    Accelerator,
    Driver,
    Layer,
    Mapping,
    Placement,
    arranged,
    part,
)
from accc.targets.offload.tiles import Loops

_MOST_FILTERS, _LONGEST_SIDE, _LONGEST_KERNEL, _LONGEST_STRIDE = 255, 1023, 255, 7


def _blocks(layer: Layer) -> int:
    return ceil_div(layer["channels"], BLOCK)


def _span(layer: Layer, axis: int, outputs: range) -> range:
    """The rows or columns of the padded input that some outputs need."""
    stride, kernel = layer.options["strides"][axis], layer.shapes[1][2 + axis]
    return range(outputs.start * stride, outputs[-1] * stride + kernel)


def _padded(layer: Layer, driver: Driver) -> tuple[Tile, Tile]:
    """The input and the filters, with zeros around the grid and up to whole channel blocks."""
    (x, w), (top, left, bottom, right) = driver.operands, layer.options["pads"]
    channels, (images, given, rows, columns) = _blocks(layer) * BLOCK, layer.shapes[0]
    inputs = Pad(x, (0, 0, top, left), (0, channels - given, bottom, right), 0)
    filters = Pad(w, (0, 0, 0, 0), (0, channels - given, 0, 0), 0)
    return (
        driver.hold(inputs, images, channels, top + rows + bottom, left + columns + right),
        driver.hold(filters, layer["filters"], channels, *layer.shapes[1][2:]),
    )


def _configure(driver: Driver, register: int, value: int) -> None:
    driver.poke(BASE + 4 * register, value << 8 * (4 * register % WORD))


def _packed(fields: abc.Mapping[str, tuple[int, int]], **values: int) -> int:
    assert all(0 <= value < 1 << fields[name][1] for name, value in values.items())
    return sum(value << fields[name][0] for name, value in values.items())


@dataclass(frozen=True)
class Convolution(Mapping):
    numerics: hlscnn.Numerics
    weight_bytes: int
    output_bytes: int
    operation: ClassVar[str] = "conv2d"
    limits: ClassVar[abc.Mapping[str, int]] = {"channels": 4088}

    @property
    def _soc_bytes(self) -> int:
        return hlscnn.soc_window(self.weight_bytes, self.output_bytes).size

    def _filter_bytes(self, layer: Layer) -> int:
        taps = layer["kernel_height"] * layer["kernel_width"]
        return _blocks(layer) * BLOCK * taps * width(self.numerics.weight_format)

    def refusal(self, layer: Layer) -> str | None:
        kernel = layer.shapes[1][2:]
        if max(layer.options["strides"]) > _LONGEST_STRIDE or max(kernel) > _LONGEST_KERNEL:
            return f"its strides end at {_LONGEST_STRIDE}, and its kernels at {_LONGEST_KERNEL}"
        if self._filter_bytes(layer) > self.weight_bytes:
            return f"one filter takes {self._filter_bytes(layer):,} bytes of {self.weight_bytes:,}"
        if kernel[0] * kernel[1] > self._words(layer):
            return "the output scratchpad or the SoC's memory cannot span the kernel"
        return None

    def numbers(self, layer: Layer, ranges: abc.Sequence[Distribution]) -> abc.Sequence[str]:
        activations = spell(self.numerics.activations)
        return activations, spell(self.numerics.weights), activations

    def describe(self, layer: Layer) -> dict[str, Any]:
        accumulator = {"accumulator": spell(self.numerics.accumulator), "block": BLOCK}
        return {"formats": super().describe(layer)["formats"] | accumulator}

    def _words(self, layer: Layer) -> int:
        """How large the grid of one start may be.

        Its outputs must fit the scratchpad, its inputs the SoC's memory, and each side a register.
        """
        sides = (len(_span(layer, axis, range(layer.result[2 + axis]))) for axis in range(2))
        words = min(self.output_bytes, self._soc_bytes // _blocks(layer)) // WORD
        return words if max(sides) <= _LONGEST_SIDE else min(words, _LONGEST_SIDE)

    def tile(self, layer: Layer, placement: Placement) -> Loops:
        """The filters, rows and columns of each start.

        A filter takes one word of the output scratchpad for each position of the input's grid, and
        fetches each channel block of that grid. So one operand stands for both, in a memory that
        is as many times larger as there are blocks. Traffic depends on the grid alone, so a start
        then takes as many filters as fit.
        """
        extents = dict(zip("fpq", layer.result[1:], strict=True))
        kernel, blocks = dict(zip("rs", layer.shapes[1][2:], strict=True)), _blocks(layer)
        grid = tuple(
            shoehorn.Axis(((dim, stride), (tap, 1)), 0, _span(layer, i, range(extents[dim]))[-1])
            for i, (dim, tap, stride) in enumerate(
                zip("pq", "rs", layer.options["strides"], strict=True)
            )
        )
        weights = tiles.operand(extents, "f", self._filter_bytes(layer), 1)
        fetches = shoehorn.Operand((*weights.axes, *grid), WORD * blocks, 0)
        problem = shoehorn.Problem(
            tuple(extents.items()),
            tuple(kernel.items()),
            (fetches, weights),
            (),
            accumulator_width=0,
            result_width=0,
            store_width=WORD,
            spills=False,
            slides=False,
        )
        space = self._words(layer) * WORD * blocks
        sizes = space, min(self.weight_bytes, _MOST_FILTERS * weights.width)
        tiling = tiles.best(problem, sizes, space)
        outside = tiling.nodes[: tiling.nodes.index(shoehorn.Stage(0))]
        steps = {d: tiling.steps[d] for d in "pq" if d in outside}
        sides = (len(_span(layer, i, range(steps.get(d, extents[d])))) for i, d in enumerate("pq"))
        fitting = min(self.output_bytes // WORD // prod(sides), sizes[1] // weights.width)
        steps = ({"f": fitting} if fitting < extents["f"] else {}) | steps
        return Loops(tuple(steps.items()))

    def _cuts(self, layer: Layer, loops: Loops) -> list[list[range]]:
        steps, extents = loops.plain("fpq"), zip("fpq", layer.result[1:], strict=True)
        cuts = [tiles.pieces(range(size), steps.get(dim, size)) for dim, size in extents]
        filters, sides = len(cuts[0][0]), [len(_span(layer, i, cuts[1 + i][0])) for i in range(2)]
        if (
            filters * prod(sides) * WORD > self.output_bytes
            or filters * self._filter_bytes(layer) > self.weight_bytes
            or _blocks(layer) * prod(sides) * WORD > self._soc_bytes
            or filters > _MOST_FILTERS
            or max(sides) > _LONGEST_SIDE
        ):
            raise PassFailedException(
                f"{filters} filters on a grid of {sides[0]} by {sides[1]} do not fit its memories"
            )
        return cuts

    def pareto_set(self, layer: Layer) -> abc.Sequence[Option]:
        placement = Placement()
        return [Option(frozenset(), 0, self.traffic(layer, placement, self.tile(layer, placement)))]

    def traffic(self, layer: Layer, placement: Placement, loops: Loops) -> int:
        filters, rows, columns = self._cuts(layer, loops)
        weights = sum(ceil_div(len(f) * self._filter_bytes(layer), WORD) for f in filters)
        grid = sum(
            len(_span(layer, 0, p)) * len(_span(layer, 1, q)) for p, q in product(rows, columns)
        )
        images, count, height, breadth = layer.result
        words = weights + images * count * (grid * _blocks(layer) + height * breadth)
        return words * WORD

    def lower(self, layer: Layer, driver: Driver) -> None:
        (x, w), blocks = _padded(layer, driver), _blocks(layer)
        filters, rows, columns = self._cuts(layer, driver.loops)
        (kernel_rows, kernel_columns), strides = layer.shapes[1][2:], layer.options["strides"]
        grids = {}
        for image, p, q in product(range(layer["images"]), rows, columns):
            r, c = _span(layer, 0, p), _span(layer, 1, q)
            axes = (blocks, 0, BLOCK), (len(r), 1, 1), (len(c), 2, 1), (BLOCK, 0, 1)
            grid = arranged(part(x, image, range(blocks * BLOCK), r, c), *axes)
            grids[image, p, q] = grid
        # Filters pass through the SoC's memory too. Inputs stay there if all of them fit beside.
        staged = round_up(len(filters[0]) * self._filter_bytes(layer), WORD)
        sizes = [prod(geometry(grid)[1]) * width("int16") for grid in grids.values()]
        stay = staged + sum(sizes) <= self._soc_bytes
        places = list(accumulate(sizes, initial=staged)) if stay else [0] * len(sizes)
        driver.allocate(SOC, "uint8", places[-1] if stay else max(staged, *sizes))
        kernel = {"kernel_rows": kernel_rows, "kernel_columns": kernel_columns}
        kernel |= {"row_stride": strides[0], "column_stride": strides[1]}
        _configure(driver, hlscnn.KERNEL, _packed(hlscnn.KERNEL_FIELDS, **kernel))
        _configure(driver, hlscnn.WEIGHT_BASE, hlscnn.WEIGHTS_AT)
        _configure(driver, hlscnn.OUTPUT_BASE, hlscnn.WEIGHTS_AT + self.weight_bytes)
        for f in filters:
            self._load_filters(layer, driver, part(w, f))
            _configure(driver, hlscnn.CHANNEL, _packed(hlscnn.CHANNEL_FIELDS, filters=len(f)))
            for ((image, p, q), grid), address in zip(grids.items(), places, strict=False):
                place = dense(SOC, "int16", address, *geometry(grid)[1])
                if f == filters[0] or not stay:
                    driver.write(place, grid.cast("int16"))
                self._convolve(layer, driver, place, part(driver.result, image, f, p, q))

    def _load_filters(self, layer: Layer, driver: Driver, w: Tile) -> None:
        count, channels, rows, columns = geometry(w)[1]
        blocks, format = channels // BLOCK, self.numerics.weight_format
        axes = (count, 0, 1), (blocks, 1, BLOCK), (rows, 2, 1), (columns, 3, 1), (BLOCK, 1, 1)
        packed = driver.hold(arranged(w, *axes), count, blocks, rows, columns, BLOCK)
        size = count * channels * rows * columns
        spare = -size % (WORD // width(format))
        place = dense(SOC, format, 0, size + spare)
        driver.write(place, Pad(dense(HOST, format, packed.address, size), (0,), (spare,), 0))
        _configure(driver, hlscnn.SOURCE, geometry(place)[0])
        _configure(driver, hlscnn.LENGTH, (size + spare) * width(format) // WORD)
        driver.poke(hlscnn.WEIGHTS_AT)

    def _convolve(self, layer: Layer, driver: Driver, inputs: Tile, result: Tile) -> None:
        address, (_, rows, columns, _), *_ = geometry(inputs)
        count, height, breadth = geometry(result)[1]
        _configure(driver, hlscnn.INPUT_BASE, address)
        for register, sizes in (
            (hlscnn.INPUT_SIZE, (columns, rows, layer["channels"])),
            (hlscnn.OUTPUT_SIZE, (breadth, height, count)),
        ):
            fields = dict(zip(hlscnn.SIZE_FIELDS, sizes, strict=True))
            _configure(driver, register, _packed(hlscnn.SIZE_FIELDS, **fields))
        _configure(driver, hlscnn.START, 0)
        # A window's result lies at the position of its centre.
        centres = (
            range(kernel // 2, kernel // 2 + size * stride, stride)
            for kernel, size, stride in zip(
                layer.shapes[1][2:], (height, breadth), layer.options["strides"], strict=True
            )
        )
        words = part(
            dense("outputs", "int16", 0, count, rows, columns, BLOCK), range(count), *centres
        )
        axes = (count, 0, 1), (height, 1, 1), (breadth, 2, 1)
        lanes = window(words, (0, 0, 0, (count - 1) % BLOCK), *axes)
        driver.write(result, lanes.cast(str(result.format)))

    def specify(self, layer: Layer, driver: Driver) -> None:
        (x, w), (images, count, height, breadth) = _padded(layer, driver), layer.result
        (row_stride, column_stride), one = layer.options["strides"], (1, None, 0)
        grid = (images, 0, 1), one, (height, 2, row_stride), (breadth, 3, column_stride)
        axes = (images, 0, 1), (count, 1, 1), (height, 2, 1), (breadth, 3, 1), one
        sums = arranged(driver.allocate(HOST, "int16", *layer.result), *axes)
        taps = product(range(_blocks(layer)), *map(range, layer.shapes[1][2:]))
        for i, (block, row, column) in enumerate(taps):
            corner = range(1), range(block * BLOCK, 1), range(row, 1), range(column, 1)
            inputs = arranged(part(x, *corner), *grid, (BLOCK, 1, 1)).cast("int16")
            weights = arranged(part(w, *corner), one, (count, 0, 1), one, one, (BLOCK, 1, 1))
            total: Vector = self.numerics.partial(inputs, weights, (4,))
            driver.write(sums, self.numerics.stored(total + sums.cast("int32") if i else total))
        driver.write(arranged(driver.result, *axes), sums.cast(str(driver.result.format)))

    def examples(self) -> abc.Sequence[Layer]:
        shapes = ((1, 12, 2, 2), (2, 12, 2, 2)), ((1, 3, 4, 3), (1, 3, 3, 3))
        options = (
            {"strides": (1, 1), "pads": (0, 1, 0, 0)},
            {"strides": (2, 1), "pads": (1, 0, 1, 0)},
        )
        numbers = tuple(self.numbers(Layer("conv2d", ()), ()))
        return [Layer("conv2d", *case, numbers) for case in zip(shapes, options, strict=True)]


def accelerator(settings: abc.Mapping[str, Any]) -> Accelerator:
    formats: list[Any] = [
        Spec.parse(settings[role]).format() for role in ("weights", "activations", "accumulator")
    ]
    assert all(isinstance(format, Fixed) for format in formats)
    numerics = hlscnn.Numerics(*formats)
    sizes = settings["weight_scratchpad"], settings["output_scratchpad"]
    return Accelerator(hlscnn.hlscnn(numerics, *sizes), [Convolution(numerics, *sizes)], False)
