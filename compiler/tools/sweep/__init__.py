"""Compiles, and perhaps evaluates, every combination of some settings."""
