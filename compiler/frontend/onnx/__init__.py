"""Imports ONNX models as `nn` ops."""
