"""What HLSCNN's 8-bit weights do to a whole network, why, and the formats that repair it.

python examples/hlscnn_case_study.py MODEL.onnx DATA.npz [--calibrate OTHER.npz]

It uses nothing but accc's commands, and prints each one as it runs.
"""

import argparse
import json
import shlex
import subprocess
import sys
import tempfile
from typing import Any


def accc(*words: object) -> dict[str, Any]:
    texts = [str(word) for word in words]
    print("$ accc", shlex.join(texts), flush=True)
    done = subprocess.run([sys.executable, "-m", "accc", *texts, "--json"], stdout=subprocess.PIPE)
    if done.returncode:
        sys.exit(done.returncode)
    return json.loads(done.stdout)


def top_1(result: dict[str, Any]) -> str:
    return (
        f"top-1 {result['accuracy']:.2%}, beside {result['reference_accuracy']:.2%} in float, "
        f"on {result['samples']:,} samples\n"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model")
    parser.add_argument("data", help="inputs, and their labels")
    parser.add_argument("--calibrate", help="other inputs, which place the binary points")
    parser.add_argument("--search", type=int, default=200, help="samples that the search may see")
    arguments = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        compile = [arguments.model, "-o", folder, "--target", "hlscnn", "--set", "trace_limit=0"]
        evaluate = ["eval", folder, "--model", arguments.model, "--data", arguments.data]
        calibrate = ["--calibrate", arguments.calibrate] if arguments.calibrate else []

        weights = accc(*compile)["target"]["weights"]
        print(f"As designed, with weights in {weights}:", top_1(accc(*evaluate)))

        found = accc(*evaluate, "--diagnose", "--limit", arguments.search, *calibrate)["diagnosis"]
        for tensor in found["tensors"][:5]:
            print(
                f"{tensor['layer']!r}, {tensor['tensor']}: alone, an error of "
                f"{tensor['output_error']:.0%} in the outputs; of {tensor['count']:,} values, "
                f"{tensor['saturated']:,} saturate and {tensor['underflowed']:,} underflow"
            )
        print()

        settings = found["proposal"]["settings"]
        accc(*compile, *(word for key in settings for word in ("--set", f"{key}={settings[key]}")))
        print("With the proposed formats:", top_1(accc(*evaluate)))


if __name__ == "__main__":
    main()
