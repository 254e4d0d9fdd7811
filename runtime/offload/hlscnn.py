"""The ILA of HLSCNN's convolution unit, as on `master` of PrincetonUniversity/hlscnn-ila.

The design's rounding and overflow modes are not published, so its formats are parameters.
"""

from dataclasses import dataclass, replace

from accc.runtime.ila.control import Expression, Peek, choose, least, most
from accc.runtime.ila.datapath import (
    ADDRESS,
    ANSWER,
    DATA,
    MODE,
    WORD,
    dense,
    lets,
    narrow,
    port_instructions,
    shift_right,
    variables,
    window,
)
from accc.runtime.ila.language import (
    Bytes,
    Dot,
    For,
    If,
    Ila,
    Instruction,
    Let,
    Memory,
    Port,
    Require,
    Set,
    Splat,
    Statement,
    Tile,
    Vector,
    Write,
)
from accc.runtime.numbers import Fixed

BASE = 0x32000000  # of the registers; the design ignores every address above them
WEIGHTS_AT = 0x4000
SOC = "soc"
SOC_AT, SOC_BYTES = 0x50000, 0x30000
BLOCK = 8
BIAS_FRACTION = 14
REGISTERS = 32
SOURCE, LENGTH = 4, 5
START, INPUT_BASE, WEIGHT_BASE, OUTPUT_BASE, INPUT_SIZE, OUTPUT_SIZE, KERNEL, CHANNEL = range(
    17, 25
)

# Name -> (lowest bit, width).
SIZE_FIELDS = {"columns": (0, 10), "rows": (10, 10), "channels": (20, 12)}
KERNEL_FIELDS = {
    "kernel_columns": (0, 8),
    "kernel_rows": (8, 8),
    "column_stride": (16, 3),
    "row_stride": (19, 3),
}
CHANNEL_FIELDS = {
    "bias": (0, 16),
    "use_bias": (16, 1),
    "relu": (17, 1),
    "accumulate": (18, 1),
    "filters": (19, 8),
    "write_back": (27, 1),
}


@dataclass(frozen=True)
class Numerics:
    """The formats, and the steps of the data path that follow from them."""

    weights: Fixed
    activations: Fixed
    accumulator: Fixed

    @property
    def weight_format(self) -> str:
        return "int8" if self.weights.bits <= 8 else "int16"

    def _convert(self, x: Vector, bits: int, fraction: int, to: Fixed) -> tuple[Vector, int]:
        """`x` in the format `to`, and how many bits it now needs."""
        dropped = fraction - to.fraction
        bits += (dropped > 0 and to.rounding != "floor") - dropped
        x = shift_right(
            x if bits + max(dropped, 0) <= 32 else x.cast("int64"), dropped, to.rounding
        )
        fits = bits < to.bits or (bits == to.bits and to.overflow != "symmetric")
        return (x, bits) if fits else (narrow(x, to.bits, to.overflow), to.bits)

    def partial(self, inputs: Vector, weights: Vector, axes: tuple[int, ...]) -> Vector:
        """Eight products, summed in the accumulator and narrowed to an activation, as int32."""
        bits = self.weights.bits + self.activations.bits + 3
        fraction = self.weights.fraction + self.activations.fraction
        total: Vector = Dot(inputs, weights, axes, "int32" if bits <= 32 else "int64")
        gained = self.accumulator.fraction - fraction
        if gained < 0 or bits + gained >= self.accumulator.bits:  # else it holds the sum as it is
            total, bits = self._convert(total, bits, fraction, self.accumulator)
            fraction = self.accumulator.fraction
        return self._convert(total, bits, fraction, self.activations)[0].cast("int32")

    def stored(self, total: Vector) -> Vector:
        return narrow(total, self.activations.bits, self.activations.overflow).cast("int16")

    def finished(self, total: Vector, bias: Expression, floor: Expression) -> Vector:
        """The last tap's sum, with the bias and ReLU, which act in the accumulator's format."""
        fraction = max(self.activations.fraction, BIAS_FRACTION)
        wide = total.cast("int64") << fraction - self.activations.fraction
        wide = wide + (bias << fraction - BIAS_FRACTION)
        bits = 18 + fraction - min(self.activations.fraction, BIAS_FRACTION)
        wide, bits = self._convert(wide, bits, fraction, self.accumulator)
        result = self._convert(wide.max(floor), bits, self.accumulator.fraction, self.activations)
        return result[0].cast("int16")


def _register(number: Expression | int, low: int = 0, width: int = 32) -> Expression:
    return Peek("registers", number * 4, low, width)


def _reach(axis: str) -> tuple[Statement, ...]:
    """The outputs along an axis whose input, for the current tap, lies inside the grid."""
    size, kernel, stride, tap, outputs = variables(
        f"{axis}s kernel_{axis}s {axis}_stride {axis}_tap output_{axis}s"
    )
    start, first = variables(f"{axis}_start first_{axis}")
    end = least(outputs, (size - 1 - start) // stride + 1)
    return lets(
        **{f"{axis}_start": kernel // 2 % stride + tap - kernel // 2},
        **{f"first_{axis}": most((stride - 1 - start) // stride, 0), f"{axis}_count": end - first},
    )


def _convolve(numerics: Numerics) -> tuple[Statement, ...]:
    """The hardware visits inputs, and scatters each to its outputs. One output still meets its taps
    in the order of channel block, kernel row and kernel column, so that is the order here, for
    all outputs at once. `sums` gathers their lanes as [row, column, filter].
    """
    rows, columns, filters, blocks, block = variables("rows columns filters blocks block")
    kernel_rows, kernel_columns, row_tap, column_tap = variables(
        "kernel_rows kernel_columns row_tap column_tap"
    )
    row_stride, column_stride, output_rows, output_columns = variables(
        "row_stride column_stride output_rows output_columns"
    )
    row_start, column_start, first_row, first_column, row_count, column_count = variables(
        "row_start column_start first_row first_column row_count column_count"
    )
    bias, use_bias, relu, accumulate, channels = variables("bias use_bias relu accumulate channels")
    top, left = kernel_rows // 2 % row_stride, kernel_columns // 2 % column_stride

    grid, plane = (output_rows, output_columns, filters), rows * columns * WORD
    strides = row_stride * columns * WORD, column_stride * WORD, plane
    words = Tile("outputs", "int16", (top * columns + left) * WORD, (*grid, BLOCK), (*strides, 2))
    lane = (top * columns + left) * WORD + (filters - 1) % BLOCK * 2
    results = Tile("outputs", "int16", lane, (*grid, 1), (*strides, 0))
    all_sums = dense("sums", "int16", 0, *grid, 1)

    # Every filter fetches the inputs anew, and that is what counts as traffic.
    source = _register(INPUT_BASE) + block * plane
    fetched = Tile(SOC, "int16", source, (filters, rows * columns * BLOCK), (0, 2))
    fetch = Write(
        dense("block", "int16", 0, rows * columns * BLOCK),
        window(fetched, (0, 0), (rows * columns * BLOCK, 1, 1)),
    )

    row, column = row_start + first_row * row_stride, column_start + first_column * column_stride
    shape = row_count, column_count, 1, BLOCK
    inputs = Tile("block", "int16", (row * columns + column) * WORD, shape, (*strides[:2], 0, 2))
    size = 1 if numerics.weight_format == "int8" else 2
    taps, tap = kernel_rows * kernel_columns, row_tap * kernel_columns + column_tap
    weights = Tile(
        "weights",
        numerics.weight_format,
        (block * taps + tap) * BLOCK * size,
        (1, 1, filters, BLOCK),
        (0, 0, blocks * taps * BLOCK * size, size),
    )
    first_sum = (first_row * output_columns + first_column) * filters * 2
    sums = Tile("sums", "int16", first_sum, (row_count, column_count, filters, 1), all_sums.strides)
    partial = numerics.partial(inputs, weights, (3,))
    added = choose(bias < 1 << 15, bias, bias - (1 << 16)) * use_bias

    def update(total: Vector) -> tuple[Statement, ...]:
        finishes = block.eq(blocks - 1) & tap.eq(taps - 1) & (use_bias | relu).eq(1)
        finished = numerics.finished(total, added, choose(relu, 0, -1 << 62))
        return (If(finishes, (Write(sums, finished),), (Write(sums, numerics.stored(total)),)),)

    overwrites = block.eq(0) & tap.eq(0) & accumulate.eq(0)
    one_tap = If(overwrites, update(partial), update(partial + sums.cast("int32")))
    row_of_taps = *_reach("column"), If((row_count > 0) & (column_count > 0), (one_tap,))
    all_taps = For(
        "row_tap", kernel_rows, (*_reach("row"), For("column_tap", kernel_columns, row_of_taps))
    )
    work = (
        Write(all_sums, results),
        For("block", blocks, (fetch, all_taps)),
        Write(words, Splat(0, "int16")),
        Write(results, all_sums),
    )
    registers = {INPUT_SIZE: SIZE_FIELDS, KERNEL: KERNEL_FIELDS, CHANNEL: CHANNEL_FIELDS}
    return (
        *(
            Let(name, _register(number, *bits))
            for number, fields in registers.items()
            for name, bits in fields.items()
        ),
        Require(
            rows * columns * channels * filters * taps * row_stride * column_stride > 0,
            "a size or a stride of the convolution is zero",
        ),
        Let("blocks", (channels + BLOCK - 1) // BLOCK),
        Let("output_rows", (rows - top + row_stride - 1) // row_stride),
        Let("output_columns", (columns - left + column_stride - 1) // column_stride),
        If((output_rows > 0) & (output_columns > 0), work),
    )


def soc_window(weight_bytes: int, output_bytes: int) -> Port:
    """Where the host writes the SoC's memory. Larger scratchpads push it up, and make it grow."""
    base = max(SOC_AT, WEIGHTS_AT + weight_bytes + output_bytes)
    return Port(SOC, base, max(SOC_BYTES, weight_bytes, output_bytes), modes=("W", ""))


def hlscnn(numerics: Numerics, weight_bytes: int = 128 << 10, output_bytes: int = 128 << 10) -> Ila:
    address = ADDRESS & 0xFFFFFF
    scratchpads = (
        Port("weights", WEIGHTS_AT, weight_bytes, modes=("", "R")),
        Port("outputs", WEIGHTS_AT + weight_bytes, output_bytes, modes=("", "R")),
    )
    soc = soc_window(weight_bytes, output_bytes)
    virtual = Port(SOC, 0, 1 << 30, modes=("V", ""))  # what `is_vir` in a trace writes
    memories = (
        Memory(SOC, virtual.size, off_chip=True),
        Memory("weights", weight_bytes),
        Memory("outputs", output_bytes),
        Memory("block", output_bytes),
        Memory("sums", output_bytes // BLOCK),
        Memory("registers", 4 * REGISTERS, control=True),
    )

    def copy(port: Port) -> Instruction:
        """Any write to a scratchpad starts a copy from the SoC's memory, to that address."""
        at, size = address - port.base, _register(LENGTH) * WORD
        write = Write(
            dense(port.memory, "uint8", at, size), dense(SOC, "uint8", _register(SOURCE), size)
        )
        decode = MODE.eq("W") & (at >= 0) & (at < port.size)
        return Instruction(f"fill {port.memory}", decode, program=(If(size, (write,)),))

    number, in_registers = address // 4 % REGISTERS, address < WEIGHTS_AT
    configure = Set("registers", number * 4, 4, DATA >> least(address % WORD, 12) * 8)
    answer = Write(ANSWER, Bytes(_register(number) << address % WORD * 8, WORD))
    writes, starts = MODE.eq("W") & in_registers, number.eq(START)
    instructions = (
        *(replace(each, name="write soc virtually") for each in port_instructions(virtual)),
        *(each for port in (soc, *scratchpads) for each in port_instructions(port, address)),
        *map(copy, scratchpads),
        Instruction("configure", writes & starts.eq(0), program=(configure,)),
        Instruction("convolve", writes & starts, program=_convolve(numerics)),
        Instruction("read register", MODE.eq("R") & in_registers, (answer,)),
    )
    return Ila("hlscnn", memories, instructions, ports=(soc, *scratchpads), trace="fragment")
