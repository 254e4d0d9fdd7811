import os
import sys
from pathlib import Path

import lit.formats

config = globals()["config"]
config.name = "accc"
config.test_format = lit.formats.ShTest()
config.suffixes = [".mlir"]
config.test_source_root = str(Path(__file__).parent)
config.test_exec_root = str(Path(__file__).parents[2] / "build" / "lit")
config.environment["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
config.substitutions += [
    # Through the generic form and back, so that both syntaxes are printed and parsed.
    ("%roundtrip", "accc-opt %s --print-op-generic | accc-opt | accc-opt | filecheck %s"),
    ("%cases", "accc-opt %s --split-input-file --verify-diagnostics --parsing-diagnostics"),
]
