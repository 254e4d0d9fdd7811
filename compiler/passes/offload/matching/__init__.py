"""Flexible matching: an e-graph of `nn` ops, and the rules that saturate it."""
