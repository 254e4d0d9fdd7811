"""Machines with levels, PE memories, cores and flash: right results, and counts as predicted."""

import random
import re
from collections import Counter

import numpy as np
import pytest
from models import SMALL, conv
from networks import Graph
from support import ROOT, assert_runs_right, command, inputs_for

import accc
from accc.passes.npu import map_leaves
from accc.scheduling.shoehorn.pipelines import Pipeliner

OPERANDS = ["inputs", "weights", "outputs"]
LOCAL = {"levels.local.size": "4KiB"}
PADS = {"levels.pad.size": 64, "levels.pad.per": "pe", "dataflow": "any", "array": "4x4"}


def convolution(channels=8, size=9):
    g = Graph()
    x, w = g.input("x", [1, channels, size, size]), g.parameter([16, channels, 3, 3])
    return g.model(g.op("Relu", g.op("Conv", x, w, name="conv.1", pads=[1] * 4)))


def compiled(folder, settings, model=None, target="npu", **options):
    return accc.compile(model or convolution(), folder / "out", target, settings, **options)


def level(program, name):
    return next(x for x in program.report["machine"]["levels"] if x["name"] == name)


def random_machine(draw):
    def some():
        return [x for x in OPERANDS if draw.random() < 0.7] or OPERANDS

    sizes = {"core": [256, 1024, 4096], "pe": [12, 32, 200]}
    levels = {
        f"{per}{i}": {"per": per, "size": draw.choice(sizes[per]), "holds": some()}
        | {"width": draw.choice([0, 4, 32]), "ports": draw.randint(1, 2)}
        for per in sizes
        for i in range(draw.choice([0, 1, 1, 2]))
    }
    dataflow = draw.choice(["ws", "os", "is", "rs", "any", "c r / k / p q"])
    shape = [draw.randint(1, 6) for _ in range(2 + (dataflow == "any" or "/" in dataflow))]
    return {
        "levels": levels,
        "dataflow": dataflow,
        "array": "x".join(map(str, shape)),
        "multicast": OPERANDS if dataflow in ("ws", "is") or draw.random() < 0.6 else some(),
        "cores": draw.choice([1, 2, 3, 4]),
        "link": draw.choice([0, 8]),
        "buffer": draw.choice(["3KiB", "12KiB", "64KiB"]),
        "weight_buffer": draw.choice([0, "4KiB"]),
        "accumulator_buffer": draw.choice([0, 0, "1KiB"]),
        "flash": draw.choice([0, "1MiB"]),
        "objective": draw.choice(["edp", "edp", "time", "energy", "traffic"]),
        "double_buffer": draw.choice(["auto", "auto", "on", "off"]),
        **{key: draw.choice(["on", "off"]) for key in ("preload", "inline_epilogue")},
        "effort": 1,
    }


def random_network(draw):
    g, c, k = Graph(), draw.randint(1, 6), draw.randint(2, 10)
    x = g.input("x", [draw.randint(1, 2), c, draw.randint(7, 12), draw.randint(7, 12)])
    window, strides, dilations = ([draw.randint(1, n), draw.randint(1, 2)] for n in (3, 2, 2))
    pads = [draw.randint(0, 1)] * 4
    x = g.op("Relu", conv(g, x, c, k, window, strides=strides, dilations=dilations, pads=pads))
    x = g.op("Add", x, conv(g, x, k, k, [3, 3], pads=[1] * 4, group=draw.choice([1, k])))
    x = g.op("MaxPool", x, kernel_shape=[2, 2])
    return g.model(g.op("Softmax", g.op("MatMul", x, g.op("Transpose", x, perm=[0, 1, 3, 2]))))


def assert_right_and_as_modelled(model, settings, folder, monkeypatch):
    """Below the scratchpad, the model that the search uses is exact too."""
    modelled, costs = Counter(), map_leaves.leaf_costs

    def recorded(*arguments):
        found = costs(*arguments)
        for name, pair in found.accesses[int(found.split.item())].by_level().items():
            for way, count in zip(("read", "write"), pair, strict=True):
                modelled[f"{name}_{way}_bytes"] += round(np.sum(count))
        return found

    monkeypatch.setattr(map_leaves, "leaf_costs", recorded)
    program = compiled(folder, settings, model)
    counters, report = assert_runs_right(program, model).counters, program.report
    assert counters["cycles"] == report["cycles"]
    for key in (f"{name}_{way}_bytes" for name in settings["levels"] for way in ("read", "write")):
        assert counters[key] == modelled[key]
    machine = report["machine"]
    parts = [x["joules"] for x in (*machine["levels"], machine["array"])]
    assert sum(parts) + machine["leakage_joules"] == pytest.approx(report["joules"])
    return program


@pytest.mark.parametrize(
    "seed", [*range(2), *(pytest.param(n, marks=pytest.mark.slow) for n in range(2, 14))]
)
def test_a_random_hierarchy(seed, tmp_path, monkeypatch):
    draw = random.Random(seed)
    assert_right_and_as_modelled(random_network(draw), random_machine(draw), tmp_path, monkeypatch)


@pytest.mark.slow
@pytest.mark.parametrize("name", [*SMALL][1::2])
def test_every_op_on_a_random_hierarchy(name, tmp_path, monkeypatch):
    settings = random_machine(random.Random(name)) | {"buffer": "64KiB"}
    assert_right_and_as_modelled(SMALL[name](), settings, tmp_path, monkeypatch)


@pytest.mark.parametrize("target", ["eyeriss", "gemmini", "ethos-u55"])
def test_a_machine_computes_the_same_bits_as_one_level(target, tmp_path):
    def outputs(program):
        return accc.runtime.load(program.path).run(None, inputs_for(program.path))[0].tobytes()

    own = outputs(program := compiled(tmp_path, {}, target=target))
    assert own == outputs(compiled(tmp_path, {"format": program.report["target"]["format"]}))


def test_energy_and_area_follow_sizes_and_formats(tmp_path):
    small, large, narrow, gated = (
        compiled(tmp_path, settings).report
        for settings in ({}, {"buffer": "64MiB"}, {"format": "float16"}, {"gated": 0.25})
    )
    assert large["joules"] > 2 * small["joules"] and large["area_mm2"] > 30 * small["area_mm2"]
    arrays = [x["machine"]["array"] for x in (small, narrow, gated)]
    assert [x["joules"] * 1e12 / small["macs"] for x in arrays] == pytest.approx([4.6, 2, 3.45])
    assert arrays[0]["area_mm2"] == pytest.approx((256 + 16) * (7700 + 4184) * 1e-6)


def test_the_simulator_counts_products_with_a_zero_factor(tmp_path):
    g, draw = Graph(), np.random.default_rng(0)
    x, w = (np.float32(draw.integers(0, 3, shape)) for shape in ((5, 12), (12, 7)))
    model = g.model(g.op("MatMul", g.input("x", [5, 12]), g.constant(w)))
    session = accc.runtime.load(compiled(tmp_path, {"gated": 0.5, "buffer": 256}, model).path)
    session.run(None, {"x": x})
    assert session.counters["zero_macs"] == np.count_nonzero(x[:, :, None] * w == 0)


def test_cores_share_the_work_until_their_link_is_full(tmp_path):
    settings, model = {"array": 4, "bandwidth": 256, **LOCAL}, convolution(16, 16)
    one, four, starved = (
        compiled(tmp_path, settings | more, model).report["cycles"]
        for more in ({}, {"cores": 4}, {"cores": 4, "link": 1})
    )
    assert one / four > 3.2 and starved > 2 * four


def chain(channels=16, size=40):
    g = Graph()
    x = g.input("x", [1, channels, size, size])
    for _ in range(2):
        x = g.op("Relu", conv(g, x, channels, channels, [3, 3], pads=[1] * 4))
    return g.model(x)


def cores_of(program):
    return re.findall(
        r"cores \[(.*)]", "".join(x.get("nest", "") for x in program.report["layers"])
    )


def test_layers_are_pipelined_where_that_beats_splitting_them(tmp_path):
    settings = {"cores": 16, "buffer": "64KiB", "preload": "off", "objective": "time"}
    split = compiled(tmp_path, settings | {"pipelining": "off"}, chain())
    assert not cores_of(split)
    program = compiled(tmp_path, settings, chain())
    assert_runs_right(program, chain())
    first, second = (set(x.split(", ")) for x in cores_of(program))
    assert len(first | second) == 16 == len(first) + len(second)
    report = program.report
    assert report["cycles"] < split.report["cycles"]
    busy = report["timeline"]["busy"]
    assert max(np.add(busy["array 0"], busy[f"array {len(first)}"])) > 1.9  # both at once
    assert report["modelled_cycles"] == pytest.approx(report["cycles"], 0.15)


@pytest.mark.parametrize("seed", [0, *(pytest.param(n, marks=pytest.mark.slow) for n in (1, 2, 3))])
def test_pipelines_on_a_random_hierarchy(seed, tmp_path, monkeypatch):
    def free(*arguments):
        rooms, cost = figures(*arguments)
        return rooms, cost._replace(cycles=1)

    figures, draw = Pipeliner._figures, random.Random(seed)
    monkeypatch.setattr(Pipeliner, "_figures", free)
    settings = random_machine(draw) | {"cores": draw.randint(4, 6), "objective": "time"}
    settings |= {"buffer": "64KiB", "weight_buffer": 0, "accumulator_buffer": 0}
    assert cores_of(
        assert_right_and_as_modelled(random_network(draw), settings, tmp_path, monkeypatch)
    )


def test_weights_come_from_flash(tmp_path):
    program = compiled(tmp_path, {"flash": "8KiB", "flash_bandwidth": 0.1})
    assert_runs_right(program, convolution())
    assert level(program, "flash")["read_bytes"] == 4 * 16 * 8 * 9
    assert "weights" not in level(program, "dram")["operands"]
    assert program.report["cycles"] > 10 * 4 * 16 * 8 * 9


def test_a_pinned_mapping_is_the_one_that_is_counted(tmp_path):
    mapping = "pad(weights) p:9 q:9 pad(inputs) pad(outputs) r:3 s:3 c:4@rows k:4@columns"
    settings = PADS | {"levels.pad.size": 76, "tiling": "off", "issue_cycles": 0}
    settings |= {"mappings.conv.1": mapping}
    program = compiled(tmp_path, settings)
    assert_runs_right(program, convolution())
    assert program.report["layers"][0]["array_cycles"] == program.report["macs"] // 16
    assert level(program, "pad")["operands"]["weights"]["write_bytes"] == 4 * 16 * 8 * 9
    assert level(program, "pad")["operands"]["inputs"]["write_bytes"] == 4 * program.report["macs"]


@pytest.mark.parametrize("objective", ["edp", "traffic"])
@pytest.mark.parametrize(
    ("loops", "inputs", "weights", "outputs"),
    [
        ("k:2 c:4", 2, 1, 1),
        ("c:4 k:2", 1, 1, 7),
        ("p:3 k:4", 13 / 9, 3, 1),
        ("", 1, 1, 1),
        ("scratchpad(outputs) c:4 k:2 scratchpad(inputs)", 2, 1, 1),
        ("scratchpad(weights) p:3 k:4", 13 / 9, 1, 1),
        ("scratchpad(inputs) scratchpad(outputs) p:3", 1, 1, 1),
    ],
)
def test_pinned_loops_decide_the_traffic(loops, inputs, weights, outputs, objective, tmp_path):
    program = compiled(tmp_path, {"mappings.conv.1": f"{loops} |", "objective": objective})
    assert_runs_right(program, convolution())
    once = np.array([8 * 81, 16 * 8 * 9, 16 * 81]) * 4
    assert program.report["dram_bytes"] == round(once @ [inputs, weights, outputs])


def test_an_operand_is_pinned_whole_while_the_other_tiles_are_searched(tmp_path):
    settings, model = {"buffer": "12KiB", "residency": "off"}, convolution(8, 16)
    program = compiled(tmp_path, settings | {"mappings.conv.1": "scratchpad(inputs) * |"}, model)
    assert_runs_right(program, model)
    before, _ = program.report["layers"][0]["nest"].split("for ", 1)
    assert "dma a to a_tile" in before
    assert (
        "dma a "
        not in compiled(tmp_path, settings, model).report["layers"][0]["nest"].split("for ")[0]
    )


@pytest.mark.parametrize(("word", "each"), [(1, 12), (8, 16), (32, 32)])
def test_the_array_reads_whole_words(word, each, tmp_path):
    """Three inputs of four bytes enter the array in each cycle."""
    settings = {"array": "4x16", "dataflow": "c / k", "levels.scratchpad.word": word}
    settings |= {"levels.scratchpad.width": 1024, "tiling": "off"}
    settings |= {"mappings.conv.1": "p:9 q:9 r:3 s:3 c:3@rows k:16@columns"}
    program = compiled(tmp_path, settings, model := convolution(3))
    assert_runs_right(program, model)
    assert level(program, "scratchpad")["operands"]["inputs"]["read_bytes"] == each * 81 * 9


def test_sums_stay_in_an_output_stationary_array_that_is_mapped(tmp_path):
    program = compiled(tmp_path, {"dataflow": "os", "multicast": "inputs", "tiling": "off"})
    assert_runs_right(program, convolution())
    assert level(program, "scratchpad")["operands"]["outputs"]["write_bytes"] == 2 * 4 * 16 * 81


def test_levels_from_the_inside_out_get_a_warning(tmp_path, caplog):
    compiled(tmp_path, {"levels.l1.size": 512, "levels.l2.size": 4096}, emit="nn")
    assert caplog.text.count("the level l2 lies inside l1, but is larger") == 1


def test_padding_takes_no_room_in_a_pe(tmp_path):
    settings = PADS | {"levels.pad.size": 4 * 81, "levels.pad.holds": "inputs"}
    settings |= {"mappings.conv.1": "pad(inputs) p:9 q:9 r:3 s:3 c:4@rows k:4@columns"}
    assert_runs_right(compiled(tmp_path, settings), convolution())


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"levels.local.size": 8}, "level local has 8 bytes.*levels.local.size=12 or more"),
        ({"levels.locl.width": 8} | LOCAL, "level locl has no size.*'local'"),
        ({"levels.local.sise": 8}, "level local has no key 'sise'.*'size'"),
        ({"levels.local.holds": ""} | LOCAL, "level local holds nothing"),
        ({"levels.local.holds": "sums"}, "holds of the level local: 'sums' is not an operand"),
        ({"levels.scratchpad.size": 8}, "`buffer` gives its size"),
        ({"levels.weights.width": 8}, "level weights has no size.*weight_buffer=SIZE"),
        ({"levels.dram.size": 8}, "cannot be named 'dram'"),
        ({"levels": 3}, "expected a table"),
        ({"array": "4x4x4"}, "leaves the depth of the array 4x4x4 unused"),
        ({"dataflow": "c / z"}, "expected one of ws, os, is, rs, any"),
        ({"multicast": "inputs"}, "add outputs to multicast"),
        ({"flash": "1KiB"}, r"take 4608 bytes of flash.*flash=4608"),
        ({"weights": "int4"} | LOCAL, "needs a decoder"),
        ({"mappings.conv.2": "k:2"}, "'conv.2', which is no product.*'conv.1'"),
        ({"mappings.conv.1": "k:2"}, "nothing below its scratchpad"),
        ({"mappings.conv.1": "r:3 |"}, "cannot cut r"),
        ({"mappings.conv.1": "k:2 k:2 |"}, "one for each dimension"),
        ({"mappings.conv.1": "k:2 * |"}, "stands for all loops"),
        ({"mappings.conv.1": "weights(inputs) |"}, "the inputs lie in scratchpad, not in weights"),
        (PADS | {"levels.pad.word": 4}, "level pad is a PE's.*remove its `word`"),
        ({"mappings.conv.1": "|", "buffer": 4096}, r"smallest that works is --set buffer=\d+"),
        ({"mappings.conv.1": "k=2"}, "'k=2' is neither a loop"),
        ({"mappings.conv.1": "k:2@rows"}, "lays out every product by itself"),
        ({"mappings.conv.1": "z:2"} | LOCAL, "the dimensions are k p q c r s"),
        ({"mappings.conv.1": "local(inputs)"} | LOCAL, r"must name local\(weights\)"),
        ({"mappings.conv.1": "k:8@rows", "dataflow": "any", "array": 4}, "8 lanes over.* 4 rows"),
        ({"mappings.conv.1": "k:2@rows", "dataflow": "c / k"}, "rows cannot take k, but only c"),
        (
            PADS | {"mappings.conv.1": "pad(inputs) pad(weights) pad(outputs) k:16"},
            "keeps 132 bytes in the level pad, which has 64",
        ),
    ],
)
def test_a_machine_that_cannot_work_is_refused(settings, message, tmp_path):
    with pytest.raises(accc.Error, match=message):
        compiled(tmp_path, settings)


@pytest.fixture(scope="module")
def ir(tmp_path_factory):
    settings = PADS | LOCAL | {"cores": 2, "flash": "8KiB"}
    return compiled(tmp_path_factory.mktemp("ir"), settings, emit="accel").path


def edited(ir, folder, pattern="", replacement=""):
    text, count = re.subn(pattern, replacement, (ir / "accel.mlir").read_text())
    assert count
    (ir / "edited.mlir").write_text(text)
    return accc.compile(ir / "edited.mlir", folder / "out")


def test_levels_and_cores_are_in_the_ir(ir, tmp_path):
    cycles = assert_runs_right(edited(ir, tmp_path), convolution()).counters["cycles"]
    assert '"array 1"' in (tmp_path / "out" / "report.json").read_text()
    assert "In each of 2 cores" in (tmp_path / "out" / "report.html").read_text()
    slower = edited(ir, tmp_path, r" \w:\d+@\w+", "")
    assert assert_runs_right(slower, convolution()).counters["cycles"] > 4 * cycles
    swapped = edited(ir, tmp_path, r"(?<=s = 3])", " cores [1, 0]")
    assert assert_runs_right(swapped, convolution()).counters["cycles"] == cycles
    racing = edited(ir, tmp_path, r"(?<=as mac\d) after \[[^]]*]", "")
    with pytest.raises(accc.Error, match=r"a dependence is missing.* bytes of local"):
        accc.runtime.load(racing.path).run(None, inputs_for(racing.path))


@pytest.mark.parametrize(
    ("pattern", "replacement", "message"),
    [
        (r"(in local( double)? at) 0", r"\1 4090", "out of range: local has 4096 bytes"),
        ("in local", "in lokal", "not lokal"),
        (" on flash", "", "write `on flash`"),
        (" on drain", " on fetch", "write `on drain`"),
        (r"step \d+ as unit", "step 1 as unit", "up to 2 cores"),
        ("(?<=s = 3])", " cores [0, 2]", "has no core 2, but only 2"),
        ("(?<=s = 3])", " cores [1]", "up to 1 cores"),
        ("(?<=s = 3])", " cores [1, 1]", "each once"),
        (r' mapping "[^"]*"', "", "a mac has a mapping here"),
        (r":\d+@rows", ":5@rows", "lanes over the array's 4 rows"),
    ],
)
def test_ir_that_the_machine_cannot_run_is_refused(pattern, replacement, message, ir, tmp_path):
    with pytest.raises(accc.Error, match=message):
        edited(ir, tmp_path, pattern, replacement)


@pytest.mark.slow
def test_a_level_of_a_file_changes_on_the_command_line(tmp_path):
    model = ROOT / "tests" / "onnx_cases" / "conv1d" / "model.onnx"
    target = ROOT / "examples" / "eyeriss_like.toml"
    arguments = "--target", target, "--set", "Levels.Sums.size=2KiB", "--json"
    done = command(model, "-o", tmp_path / "out", *arguments)
    assert re.search(r'"sums": {\s*"holds": \[\s*"outputs"\s*\],\s*"size": 2048', done.stdout)
