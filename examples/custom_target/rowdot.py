"""RowDot, an accelerator on a bus. docs/custom-targets.md walks through this file.

The host fills an input buffer and a weight buffer. A start then multiplies each row of inputs by
16 rows of weights, adds 16 biases, and leaves int32 sums for the host to read.
"""

from accc import ila

OUTPUTS = 16
MOST_ROWS = 255
INPUT_AT, WEIGHTS_AT, BIAS_AT, SUMS_AT = 0x100000, 0x200000, 0x300000, 0x400000
SHAPE_AT, START_AT = 0x00, 0x10


def instruction_set(input_bytes, weight_bytes):
    ports = (
        ila.Port("inputs", INPUT_AT, input_bytes),
        ila.Port("weights", WEIGHTS_AT, weight_bytes),
        ila.Port("bias", BIAS_AT, 4 * OUTPUTS),
        ila.Port("sums", SUMS_AT, 4 * OUTPUTS * MOST_ROWS),
    )
    memories = [ila.Memory(port.memory, port.size) for port in ports]
    memories.append(ila.Memory("shape", 4, control=True))

    # The register holds the rows in bits 0 to 7, the length of a row in bits 8 to 23, and a flag.
    rows, length = ila.Peek("shape", 0, 0, 8), ila.Peek("shape", 0, 8, 16)
    relu = ila.Peek("shape", 0, 24, 1)
    inputs = ila.dense("inputs", "int8", 0, rows, 1, length)
    weights = ila.dense("weights", "int8", 0, 1, OUTPUTS, length)
    bias = ila.dense("bias", "int32", 0, 1, OUTPUTS, 1)
    sums = ila.dense("sums", "int32", 0, rows, OUTPUTS, 1)
    multiply = (
        ila.Require(rows * length > 0, "the shape is empty"),
        ila.Write(sums, ila.Dot(inputs, weights, (2,), "int32") + bias),
        ila.If(relu, (ila.Write(sums, sums.max(0)),)),
    )

    def writes(address):
        return ila.MODE.eq("W") & ila.ADDRESS.eq(address)

    instructions = (
        *(instruction for port in ports for instruction in ila.port_instructions(port)),
        ila.Instruction("shape", writes(SHAPE_AT), program=(ila.Set("shape", 0, 4, ila.DATA),)),
        ila.Instruction("start", writes(START_AT), program=multiply),
    )
    return ila.Ila("rowdot", tuple(memories), instructions, ports=ports)


class Linear(ila.Mapping):
    operation = "linear"

    def __init__(self, input_bytes, weight_bytes):
        self.input_bytes = input_bytes
        # Flexible matching pads and cuts layers until they keep to these.
        self.multiples = {"inputs": 16, "outputs": OUTPUTS}
        self.limits = {"inputs": min(weight_bytes // OUTPUTS, input_bytes)}

    def numbers(self, layer, ranges):
        x, w = (max(values.largest, 1e-6) / 127 for values in ranges[:2])
        return f"int8*{x}", f"int8*{w}", f"int32*{x * w}", f"int32*{x * w}"

    def lower(self, layer, driver):
        x, w, bias = driver.operands
        length = layer["inputs"]
        step = min(self.input_bytes // length, MOST_ROWS)
        for first in range(0, layer["rows"], step):
            rows = range(first, min(first + step, layer["rows"]))
            driver.write(ila.dense("inputs", "int8", 0, len(rows), length), ila.part(x, rows))
            driver.poke(SHAPE_AT, len(rows) | length << 8 | layer.options["relu"] << 24)
            for column in range(0, layer["outputs"], OUTPUTS):
                block = range(column, column + OUTPUTS)
                driver.write(ila.dense("weights", "int8", 0, OUTPUTS, length), ila.part(w, block))
                driver.write(ila.dense("bias", "int32", 0, OUTPUTS), ila.part(bias, block))
                driver.poke(START_AT)
                sums = ila.dense("sums", "int32", 0, len(rows), OUTPUTS)
                driver.write(ila.part(driver.result, rows, block), sums)

    def specify(self, layer, driver):
        x, w, bias = driver.operands
        m, n, k = layer["rows"], layer["outputs"], layer["inputs"]
        rows, outputs, length, one = (m, 0, 1), (n, 0, 1), (k, 1, 1), (1, None, 0)
        pair = ila.arranged(x, rows, one, length), ila.arranged(w, one, outputs, length)
        y = ila.Dot(*pair, (2,), "int32") + ila.arranged(bias, one, outputs, one)
        result = ila.arranged(driver.result, rows, (n, 1, 1), one)
        driver.write(result, y.max(0) if layer.options["relu"] else y)

    def examples(self):
        shapes, numbers = ((2, 16), (32, 16), (32,)), ("int8*1", "int8*1", "int32*1", "int32*1")
        return [ila.Layer("linear", shapes, {"relu": relu}, numbers) for relu in (False, True)]


def accelerator(settings):
    sizes = settings["input_buffer"], settings["weight_buffer"]
    return ila.Accelerator(instruction_set(*sizes), [Linear(*sizes)])
