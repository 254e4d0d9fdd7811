"""FlexASR's control unit and the four PEs that it drives: linear layers, RNNs, GRUs and LSTMs."""

from collections.abc import Callable
from dataclasses import replace
from functools import reduce
from operator import and_

from accc.runtime.ila.control import (
    Control,
    Expression,
    Field,
    Peek,
    choose,
    count,
    most,
    summary,
    uniform,
)
from accc.runtime.ila.datapath import WORD, dense, lets, variables, wrap
from accc.runtime.ila.language import (
    Dot,
    For,
    If,
    Let,
    Lookup,
    Memory,
    Require,
    Splat,
    Statement,
    Tile,
    Vector,
    Write,
)
from accc.runtime.ila.sequencer import FAST
from accc.runtime.numbers.adaptivfloat import FIXED_FRACTION
from accc.runtime.offload.flexasr import layout, numbers
from accc.runtime.offload.flexasr.layout import (
    ACTIVATION,
    CONFIGURATION,
    CONTROL,
    CORE,
    MANAGERS,
    PES,
)
from accc.runtime.offload.flexasr.numbers import ENCODE, INTEGER

Program = tuple[Statement, ...]

_FORWARD, _BACKWARD, _DECODER = 1, 2, 3
_FIXED_VECTOR = 4 * WORD
# What a PE keeps between its steps, and what the model needs to hold one timestep's work.
MEMORIES = (
    Memory("registers", PES * 4 * _FIXED_VECTOR),
    Memory("queue", 2 * 255 * _FIXED_VECTOR),
    Memory("unclustered", 2 * layout.WEIGHT_VECTORS * WORD),
)

_PE, _TIME, _SOURCE, _TARGET, _OUTPUT = variables("pe time source target output")
_TAKEN, _POSITION, _OP, _CODE = variables("taken position op code")
_STEPS = most(CONTROL["steps1"], 1)


def _own(memory: str, vectors: int, index: Expression) -> Tile:
    """Vectors of a memory of the PE `pe`. Addresses wrap around."""
    return dense(memory, "uint8", (_PE * vectors + index % vectors) * WORD, WORD)


def _inputs(index: Expression) -> Tile:
    return _own("inputs", layout.INPUT_VECTORS, index)


def _with_buffer(
    region: Expression, step: Expression, vector: Expression, use: Callable[[Tile], Write]
) -> Statement:
    """The decoder mode works in the small buffer, which has no timesteps."""
    tiles = layout.small(region, vector), layout.large(region, step, vector)
    return If(CONTROL["mode"].eq(_DECODER), (use(tiles[0]),), (use(tiles[1]),))


def _broadcast(manager: int, region: Expression, step: Expression, size: Expression) -> Program:
    vector = count(most(size, 1), 1, 2)
    target = _inputs(MANAGERS[manager]["base_input"] + vector)
    return Let("pe", count(PES, 0, 2)), _with_buffer(
        region, step, vector, lambda x: Write(target, x)
    )


def _shift(manager: layout.Register) -> Expression:
    return FIXED_FRACTION - manager["b_weight"] - manager["b_input"]


def _multiply(number: int) -> Program:
    """One manager's part of the queue. Tiles are [output, input, row, column]."""
    manager, outputs, inputs = MANAGERS[number], CORE["outputs"], MANAGERS[number]["inputs"]
    output, input = count(outputs, 0, 3), count(inputs, 1, 3)

    def stored(rows: int) -> Tile:
        first = manager["base_weight"] + (output * inputs + input) * rows
        return _own("weights", layout.WEIGHT_VECTORS, first + count(rows, 2, 3))

    # A clustered vector holds two rows of 4-bit indices into the manager's table.
    table = Peek(CONFIGURATION, layout.CLUSTERS[number].place() + count(16), 0, 8)
    halves = (outputs, inputs, 8, WORD), (inputs * 256, 256, 2 * WORD, 2)
    uncluster = tuple(
        Write(Tile("unclustered", "uint8", half, *halves), Lookup(table, "uint8", indices))
        for half, indices in enumerate((stored(8) & 15, stored(8) >> 4))
    )
    queued = output * CORE["managers"] + number
    queue = Tile("queue", "int32", queued * _FIXED_VECTOR + count(WORD, 2, 3) * 4, (1,), (0,))
    bias_vector = _inputs(manager["base_bias"] + output)
    assert isinstance(bias_vector.address, Expression)
    bias = replace(bias_vector, address=bias_vector.address + count(WORD, 2, 3), shape=(1,))

    def finish(weights: Tile | None) -> Statement:
        x = INTEGER(_inputs(manager["base_input"] + input))
        products = None if weights is None else Dot(INTEGER(weights), x, (1, 3), "int32")
        biased, plain = (
            Write(queue, numbers.finished(products, _shift(manager), added))
            for added in (numbers.fixed(bias, manager["b_bias"]), None)
        )
        return If(CORE["use_bias"], (biased,), (plain,))

    unclustered = dense("unclustered", "uint8", 0, outputs, inputs, WORD, WORD)
    products = (
        Require(inputs > 0, "a manager with no inputs never ends"),
        If(CORE["cluster"], (*uncluster, finish(unclustered)), (finish(stored(WORD)),)),
    )
    return (If(manager["zero_active"] & CORE["zero_first"], (finish(None),), products),)


def _code(position: Control) -> Expression:
    return Peek(CONFIGURATION, layout.PROGRAM[0].place() + position, 0, 8)  # type: ignore[operator]


def _activation_step() -> Program:
    """One instruction of the activation program, for one output."""
    x, y = (
        dense("registers", "int32", (_PE * 4 + _CODE.bits(low, 2)) * _FIXED_VECTOR, WORD)
        for low in (2, 0)
    )
    state = _own("state", layout.STATE_VECTORS, ACTIVATION["buffer_base"] + _OUTPUT)
    encoded, emitted = ENCODE(x, ACTIVATION["b"]), (ACTIVATION["output_base"] + _OUTPUT) & 255
    results: dict[int, Vector] = {
        layout.COPY: y,
        layout.ADD: numbers.add(x, y),
        layout.MULTIPLY: numbers.multiply(x, y),
        layout.SIGMOID: numbers.SIGMOID(x),
        layout.TANH: numbers.TANH(x),
        layout.RELU: x.max(0),
        layout.ONE_MINUS: wrap(numbers.ONE - x, numbers.FIXED_BITS),
    }
    loads = (Write(x, Splat(0, "int32")),), (Write(x, numbers.fixed(state, ACTIVATION["b"])),)
    effects: dict[int, Program] = {
        layout.DEQUEUE: (
            Require(Field("queued") > _TAKEN, "the activation unit waits on an empty queue"),
            Write(x, dense("queue", "int32", _TAKEN * _FIXED_VECTOR, WORD)),
            Let("taken", _TAKEN + 1),
        ),
        layout.EMIT: (
            _with_buffer(CONTROL["region2"], _TARGET, emitted, lambda to: Write(to, encoded)),
        ),
        **{op: (Write(x, result),) for op, result in results.items()},
        layout.LOAD: (If(ACTIVATION["zero_first"], *loads),),
        layout.STORE: (Write(state, encoded),),
    }
    chain: Program = ()
    for op, effect in reversed(effects.items()):
        chain = (If(_OP.eq(op), effect, chain),)
    return *lets(code=_code(_POSITION), op=_CODE >> 4), *chain


def _processing_element() -> Program:
    managers, length = CORE["managers"], ACTIVATION["length"]
    core = (
        Require((managers > 0) & (managers <= 2), "a PE has one or two managers"),
        Require(CORE["outputs"] > 0, "a PE with no outputs never ends"),
        *_multiply(0),
        If(managers.eq(2), _multiply(1)),
        Let("queued", CORE["outputs"] * managers),
        CORE.clear("zero_first"),
    )
    activation = (
        Require((length > 0) & (length <= 32), "an activation program has 1 to 32 instructions"),
        Require(ACTIVATION["outputs"] > 0, "an activation unit with no outputs never ends"),
        For("output", ACTIVATION["outputs"], (For("position", length, _activation_step()),)),
        ACTIVATION.clear("zero_first"),
    )
    return (
        *lets(queued=0, taken=0),
        If(CORE["valid"], core),
        If(ACTIVATION["valid"], activation),
        Require(_TAKEN.eq(Field("queued")), "the activation unit leaves vectors in the queue"),
    )


def _timestep() -> Program:
    mode, backward = CONTROL["mode"], (CONTROL["steps1"] - _TIME) * 2 - 1
    target = choose(mode.eq(_FORWARD), _TIME * 2, choose(mode.eq(_BACKWARD), backward, 0))
    return (
        *lets(
            target=choose(mode.eq(0), _TIME, target), source=choose(mode.eq(0), _TIME, _TARGET >> 1)
        ),
        *_broadcast(0, CONTROL["region1"], _SOURCE, CONTROL["vectors1"]),
        For("pe", PES, _processing_element()),
        If(CONTROL["rnn"], _broadcast(1, CONTROL["region2"], _TARGET, CONTROL["vectors2"])),
    )


def _linear_layer() -> Statement:
    """All timesteps of a plain linear layer at once, where none can see another's work.

    That gives the results early. The last timestep then runs again by the general rules, which
    leaves every register and buffer as the hardware would. Tiles are
    [block of timesteps, timestep, PE, output, row, input, column].
    """
    manager, length = MANAGERS[0], ACTIVATION["length"]
    alike = (
        *(CORE["outputs"], ACTIVATION["b"], length),
        *(manager[name] for name in ("b_weight", "b_bias", "b_input", "inputs")),
    )
    plain = _code(1).eq(layout.EMIT << 4) & length.eq(2)
    rectified = _code(1).eq(layout.RELU << 4) & _code(2).eq(layout.EMIT << 4) & length.eq(3)
    conditions = (
        *(CORE["valid"], ACTIVATION["valid"], CORE["use_bias"], CORE["managers"].eq(1)),
        *(CORE["zero_first"].eq(0), CORE["cluster"].eq(0), CORE["outputs"] > 0),
        *(ACTIVATION["outputs"].eq(CORE["outputs"]), _code(0).eq(layout.DEQUEUE << 4)),
        *(plain | rectified, manager["inputs"].eq(CONTROL["vectors1"]), manager["inputs"] > 0),
        manager["base_input"] + manager["inputs"] <= manager["base_bias"],
        manager["base_bias"] + CORE["outputs"] <= layout.INPUT_VECTORS,
    )
    suits = reduce(and_, [*(summary("all", each) for each in conditions), *map(uniform, alike)])

    outputs, inputs, block = variables("outputs inputs block")
    output, row, input = count(outputs, 3, 6), count(WORD, 4, 6), count(inputs, 5, 6)
    step = count(_STEPS // block, 0, 6) * block + count(block, 1, 6)
    first = manager["base_weight"] + (output * inputs + input) * WORD
    weights = _own("weights", layout.WEIGHT_VECTORS, first + row)
    biases = _PE * layout.INPUT_VECTORS + manager["base_bias"] + output
    bias = dense("inputs", "uint8", biases * WORD + row, 1)
    x = dense("large", "uint8", _SOURCE * WORD, WORD)
    products = Dot(INTEGER(x), INTEGER(weights), (5, 6), "int32")
    added = numbers.fixed(bias, summary("lowest", manager["b_bias"]))
    y = numbers.finished(products, summary("lowest", _shift(manager)), added)
    result = Tile("large", "uint8", _TARGET * WORD + row, (1,), (0,))
    with_relu, without = (
        (Write(result, ENCODE(value, summary("lowest", ACTIVATION["b"]))),)
        for value in (y.max(0), y)
    )
    apart = (summary("highest", _SOURCE) < summary("lowest", _TARGET)) | (
        summary("highest", _TARGET) < summary("lowest", _SOURCE)
    )
    apart &= summary("distinct", _TARGET).eq(summary("size", _TARGET))
    emitted = (ACTIVATION["output_base"] + output) & 255
    run = (
        *lets(outputs=summary("lowest", CORE["outputs"]), inputs=CONTROL["vectors1"]),
        Let("block", choose((_STEPS % 16).eq(0), 16, 1)),
        Let("source", layout.large_index(CONTROL["region1"], step, input)),
        Let("target", layout.large_index(CONTROL["region2"], step, emitted)),
        If(apart, (If(summary("all", plain), without, with_relu), Let("done", _STEPS - 1))),
    )
    worthwhile = Field(FAST) & CONTROL["mode"].eq(0) & CONTROL["rnn"].eq(0) & (_STEPS > 1)
    return If(worthwhile, (Let("pe", count(PES, 2, 6)), If(suits, run)))


def control() -> Program:
    done = Field("done")
    return (
        Let("done", 0),
        _linear_layer(),
        For("left", _STEPS - done, (Let("time", done + Field("left")), *_timestep())),
    )
