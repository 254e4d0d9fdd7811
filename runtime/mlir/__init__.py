"""Runs the `mlir` target's programs through upstream MLIR."""
