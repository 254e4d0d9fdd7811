"""Transformations of the IR, one in each file."""
