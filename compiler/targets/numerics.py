"""The settings that choose an accelerator's number formats."""

from accc.targets.settings import Parsers, one_of

SETTINGS: Parsers = {
    "format": one_of("float32", "float16", "bfloat16"),
    "accumulator": one_of("float32", "float16", "bfloat16"),
}
