"""CUDA sources and launch plans."""
