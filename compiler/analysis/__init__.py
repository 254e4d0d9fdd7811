"""Checks of compiled programs and of the IR against references."""
