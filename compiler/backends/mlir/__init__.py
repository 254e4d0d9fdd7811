"""Prints looptree nests in upstream MLIR's dialects."""
