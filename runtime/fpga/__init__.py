"""Runs FPGA programs: on a board, on Intel's emulator, or on any OpenCL device."""
