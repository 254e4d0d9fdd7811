"""The settings of the export to upstream MLIR."""

from dataclasses import dataclass

from accc.targets.settings import Settings, parse_size, setting


@dataclass(frozen=True)
class MlirSettings(Settings):
    BACKEND = DEFAULTS = "mlir"

    buffer: int = setting(parse_size)
