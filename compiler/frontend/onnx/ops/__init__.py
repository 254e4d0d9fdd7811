"""One importer function for each ONNX op. Every module here adds its ops to the table."""

from importlib import import_module

from accc.frontend.onnx.ops.node import IMPORTERS, Node
from accc.runtime.discovery import modules_of

for _name in modules_of(__name__):
    import_module(f"{__name__}.{_name}")

__all__ = ["IMPORTERS", "Node"]
