"""Simulates the programs of scratchpad accelerators."""
