"""Upstream linalg on tensors, as torch-mlir and IREE print it, to `nn`."""

from accc.frontend.linalg.importer import import_linalg

__all__ = ["import_linalg"]
