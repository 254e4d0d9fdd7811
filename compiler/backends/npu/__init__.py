"""Instruction streams for accelerators that an ILA describes."""
