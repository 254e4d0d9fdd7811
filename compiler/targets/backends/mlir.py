"""The settings of the export to upstream MLIR."""

from accc.targets.settings import Parsers, parse_size

DEFAULTS = "mlir"
SETTINGS: Parsers = {"buffer": parse_size}
