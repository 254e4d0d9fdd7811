"""`accc prune`: from an ONNX model to a smaller one, by least squares and a search over ratios."""
