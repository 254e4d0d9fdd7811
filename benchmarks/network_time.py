"""Whole networks on `npu`, scheduled for energy times delay, beside their floors.

    python benchmarks/network_time.py [--networks unet FILE.onnx ...] [--buffers 512KiB ...]
        [--set KEY=VALUE ...]

The format is int8 unless --set says otherwise. Each program is simulated, which must confirm the
report's bytes and cycles. The model is what Shoehorn and COSMA predicted from the loops. The error
is relative, against onnxruntime in float32, on the first output.
"""

import argparse
import sys
import tempfile
from pathlib import Path

import onnx
from npu_runs import compile_and_run, simulate

sys.path.insert(0, str(Path(__file__).parent.parent / "examples"))
import networks

NETWORKS = ["resnet18", "resnet50", "mobilenet_v2", "densenet121", "unet", "minilm"]


def attention(heads: int = 12, tokens: int = 512, width: int = 32) -> onnx.ModelProto:
    g = networks.Graph()
    q, k, v = (g.input(name, [1, heads, tokens, width]) for name in "qkv")
    scores = g.op("MatMul", q, g.op("Transpose", k, perm=[0, 1, 3, 2]))
    shares = g.op("Softmax", g.op("Mul", scores, g.number(width**-0.5)), axis=-1)
    return g.model(g.op("MatMul", shares, v))


def build(name: str) -> onnx.ModelProto:
    own = {"attention": attention, "minilm512": lambda: networks.minilm(tokens=512)}
    return (
        onnx.load(name) if name.endswith(".onnx") else own.get(name, lambda: networks.build(name))()
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--networks", nargs="+", default=NETWORKS)
    parser.add_argument("--buffers", nargs="+", default=["64KiB", "512KiB", "2MiB"])
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    arguments = parser.parse_args()
    given = {"format": "int8", **dict(word.split("=", 1) for word in arguments.set)}
    headings = ["Network", "Buffer", "Time, ms", "Over floor", "Energy, mJ", "DRAM bytes"]
    headings += ["Over floor", "Instructions", "Model over counted time", "Gap", "Compile, CPU s"]
    headings += ["Error"]
    print(f"| {' | '.join(headings)} |\n" + "|---" * len(headings) + "|", flush=True)
    for name in arguments.networks:
        model = build(name)
        for buffer in arguments.buffers:
            with tempfile.TemporaryDirectory() as folder:
                settings = given | {"buffer": buffer}
                report, moved, seconds = compile_and_run(model, Path(folder), settings, run=False)
                error = simulate(Path(folder), report, model)
            cells = [name, buffer, f"{report['seconds'] * 1e3:.2f}"]
            cells += [
                f"{report['seconds'] / report['floor_seconds']:.3f}",
                f"{report['joules'] * 1e3:.2f}",
            ]
            cells += [
                f"{moved:,}",
                f"{moved / report['floor_bytes']:.3f}",
                f"{report['instructions']:,}",
            ]
            cells += [f"{report.get('modelled_cycles', 0) / report['cycles']:.3f}"]
            cells += [f"{report['gap']:.2%}" if report["gap"] else "0", f"{seconds.total():.1f}"]
            cells += [f"{error:.2g}"]
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
