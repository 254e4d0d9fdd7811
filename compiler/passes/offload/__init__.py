"""Accelerators that are driven one operation at a time, and the mappings onto them."""
