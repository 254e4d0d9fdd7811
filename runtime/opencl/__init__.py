"""Finds OpenCL devices, and runs programs on them through pyopencl."""
