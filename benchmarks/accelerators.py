"""VTA, FlexASR and HLSCNN on whole networks, and on single operators.

    python benchmarks/accelerators.py offloads [--networks resnet20 lstm]
    python benchmarks/accelerators.py operators
    python benchmarks/accelerators.py resnet20 [--targets vta flexasr,hlscnn] [--limit 2000]

`offloads` counts the calls that exact and flexible matching find. `operators` gives each mapping's
relative error over 100 inputs. `resnet20` runs `accc eval` on CIFAR-10, beside onnxruntime's time
for the same images. ResNet-20 and CIFAR-10 are read from `vision/` under ACCC_DATA.
"""

import argparse
import json
import logging
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnxruntime

import accc
from accc.dialects import nn, program
from accc.dialects.accel.calls import CallOp, DecodeOp
from accc.dialects.text import new_context
from accc.dialects.weights import Weights, attach_weights
from accc.driver.compile import Observer, compile_observed
from accc.frontend.onnx.importer import import_onnx
from accc.passes.nn.fold_scales import FoldScalesPass
from accc.passes.nn.simplify import SimplifyPass
from accc.passes.offload.match import MatchPass
from accc.runtime.deviation import relative_error
from accc.runtime.numbers.spec import Spec
from accc.runtime.offload.operations import OPERATIONS
from accc.targets import load_target
from accc.tools.reference import reference

sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))
import networks

VISION = Path(os.environ.get("ACCC_DATA", Path(__file__).parents[2] / "shared" / "data"), "vision")
RESNET20 = VISION / "resnet20_cifar10.onnx"
ACCELERATORS = "flexasr", "hlscnn", "vta"
NETWORKS = {
    "resnet20": lambda: RESNET20,
    "resnet50": lambda: networks.resnet(50),
    "mobilenet_v2": networks.mobilenet_v2,
    "lstm": networks.lstm,
    "minilm": networks.minilm,
}
SAMPLES = 100
QUICK = {"trace_limit": 0}


def offloads(arguments: argparse.Namespace) -> None:
    print("calls (share of the multiply-accumulates), exact / flexible")
    for name in arguments.networks:
        ctx, (original, weights) = new_context(), import_onnx(NETWORKS[name](), None, None)
        attach_weights(ctx, weights)
        for each in (SimplifyPass(), FoldScalesPass()):
            each.apply(ctx, original)
        for accelerator in ACCELERATORS:
            cells, start = [], time.process_time()
            for matching in ("exact", "flexible"):
                module, target = original.clone(), load_target(accelerator, {"matching": matching})
                module.attributes[program.TARGET] = program.to_attribute(target.describe())
                MatchPass().apply(ctx, module)
                weights.drop_unused(original)
                ops = [x for x in program.main_block(module).ops if isinstance(x, nn.TensorOp)]
                calls = [op for op in ops if isinstance(op, CallOp)]
                share = sum(op.macs for op in calls) / sum(op.macs for op in ops)
                cells.append(f"{len(calls)} ({share:.1%})")
            seconds = time.process_time() - start
            print(f"{name:14}{accelerator:9}{' / '.join(cells):32}{seconds:5.1f} s", flush=True)


def _linear(g):
    return g.linear(g.input("x", [16, 64]), "fc", 64, 64)


def _conv(g):
    return g.op("Conv", g.input("x", [1, 16, 8, 8]), g.parameter([16, 16, 3, 3]), pads=[1] * 4)


def _lstm(g):
    matrices = (g.constant(g.random.normal(0, 0.15, (1, 256, 64)).astype("f")) for _ in "wr")
    return g.op("LSTM", g.input("x", [8, 1, 64]), *matrices, g.parameter([1, 512]), hidden_size=64)


def _pool(kind):
    return lambda g: g.op(kind, g.input("x", [1, 1, 16, 64]), kernel_shape=[2, 1], strides=[2, 1])


def _attention(g):
    query, memory = g.input("query", [1, 64]), g.input("memory", [32, 64])
    scores = g.op("MatMul", query, g.op("Transpose", memory))
    return g.op("MatMul", g.op("Softmax", scores), memory)


OPERATORS = (
    ("linear", "vta", {}, _linear),
    ("convolution", "hlscnn", {}, _conv),
    ("convolution", "hlscnn", {"weights": "fixed16.14:floor"}, _conv),
    ("linear", "flexasr", {}, _linear),
    ("lstm", "flexasr", {}, _lstm),
    ("layer norm", "flexasr", {}, lambda g: g.layer_norm(g.input("x", [16, 64]), "norm", 64)),
    ("max pool", "flexasr", {}, _pool("MaxPool")),
    ("mean pool", "flexasr", {}, _pool("AveragePool")),
    ("attention", "flexasr", {}, _attention),
)


def operators(arguments: argparse.Namespace) -> None:
    """The peer is the float operator: on the given values, and on their codes' exact values."""
    print(f"{'relative error, %':42}{'given values':16}rounded values")
    for name, target, settings, build in OPERATORS:
        g, stages = networks.Graph(seed=1), {}
        model = g.model(output := build(g))

        def keep(step, module, weights, stages=stages):
            stages[step] = module.clone(), Weights(weights.used_by(module))

        with tempfile.TemporaryDirectory() as folder:
            made = compile_observed(Observer(after=keep), model, folder, target, settings | QUICK)
            assert made.report["offloads"][target], f"{name} stayed on the host"
            session = accc.runtime.load(folder)
        random, errors = np.random.default_rng(2), []
        for _ in range(SAMPLES):
            specs = session.get_inputs()
            feed = {x.name: random.standard_normal(x.shape, np.float32) for x in specs}
            (actual,) = session.run(None, feed)
            peers = reference(model, feed, [output])[0], _exact(*stages["accel-encode-calls"], feed)
            errors.append([100 * relative_error(actual, peer) for peer in peers])
        spread = zip(np.mean(errors, 0), np.std(errors, 0), strict=True)
        cells = "".join(f"{f'{mean:.2f} ± {deviation:.2f}':16}" for mean, deviation in spread)
        print(f"{target:9}{name:13}{settings.get('weights', ''):20}{cells}", flush=True)


def _exact(module, weights, feed):
    """The encoded program, with each call done in floats on its decoded operands."""
    block = program.main_block(module)
    values = dict(zip(block.args, feed.values(), strict=True))
    for op in block.ops:
        operands = [values[x] for x in op.operands]
        if isinstance(op, nn.WeightOp):
            values[op.result] = weights.of(op)
        elif isinstance(op, CallOp):
            formats = [Spec.parse(number).format() for number in op.plain_numbers]
            decoded = (format.decode(x) for format, x in zip(formats, operands, strict=False))
            values[op.result] = OPERATIONS[op.operation.data].reference(op.plain_options, *decoded)
        elif isinstance(op, DecodeOp):
            values[op.result] = operands[0].astype(np.float32)
        elif isinstance(op, nn.TensorOp):
            values[op.result] = op.to_host()(*operands)
    return values[program.returned(block)[0]]


def resnet20(arguments: argparse.Namespace) -> None:
    data = VISION / "cifar10_test_2000.npz"
    images, peer = (
        np.load(data)["images"][: arguments.limit],
        onnxruntime.InferenceSession(RESNET20),
    )
    start = time.process_time()
    peer.run(None, {"images": images})
    peer_seconds = time.process_time() - start
    print(f"onnxruntime: {peer_seconds:.1f} core-s for {len(images)} images", flush=True)
    for target in arguments.targets:
        with tempfile.TemporaryDirectory() as folder:
            calibration = "--calibrate", VISION / "cifar10_train_1000.npz"
            settings = [word for each in arguments.set for word in ("--set", each)]
            compiling, _ = _accc(
                RESNET20, "-o", folder, "--target", target, *calibration, *settings
            )
            seconds, result = _accc(
                "eval", folder, "--model", RESNET20, "--data", data, "--limit", arguments.limit
            )
        print(
            f"{target:16}top-1 {result['accuracy']:.2%} "
            f"(float {result['reference_accuracy']:.2%}); "
            f"compile {compiling[1]:.0f} core-s, "
            f"eval {seconds[1]:.0f} core-s in {seconds[0]:.0f} s, "
            f"{seconds[1] / peer_seconds:.0f} times onnxruntime",
            flush=True,
        )


def _accc(*words):
    """A command's seconds of wall-clock and of processor time, and its result."""
    start, command = os.times(), [sys.executable, "-m", "accc", *map(str, words), "--json"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(done.stderr)
    *_, user, system, elapsed = np.subtract(os.times(), start)
    return (elapsed, user + system), json.loads(done.stdout)


if __name__ == "__main__":
    logging.getLogger("accc").setLevel(logging.ERROR)
    tables = {each.__name__: each for each in (offloads, operators, resnet20)}
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("table", choices=tables)
    parser.add_argument("--networks", nargs="+", choices=NETWORKS, default=list(NETWORKS))
    parser.add_argument("--targets", nargs="+", default=[*ACCELERATORS, "flexasr,hlscnn"])
    parser.add_argument("--set", metavar="KEY=VALUE", action="append", default=[])
    parser.add_argument("--limit", type=int, default=2000)
    chosen = parser.parse_args()
    tables[chosen.table](chosen)
