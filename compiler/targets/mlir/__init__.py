"""The settings of the export to upstream MLIR."""
