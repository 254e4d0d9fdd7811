"""Compiling and launching the kernels of a CUDA program."""
