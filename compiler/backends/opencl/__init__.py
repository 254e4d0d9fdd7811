"""Portable OpenCL C, for GPUs and CPUs."""
