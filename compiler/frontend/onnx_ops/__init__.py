"""One importer function for each ONNX op. Importing a module here adds its ops to the table."""

from accc.frontend.onnx_ops import elementwise, linear, movement, normalisation, windows
from accc.frontend.onnx_ops.node import IMPORTERS, Node

__all__ = ["IMPORTERS", "Node", "elementwise", "linear", "movement", "normalisation", "windows"]
