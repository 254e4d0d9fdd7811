"""Descriptions of targets, and their loader."""

from accc.targets.loader import Target, builtin_file, builtin_names, load_target

__all__ = ["Target", "builtin_file", "builtin_names", "load_target"]
