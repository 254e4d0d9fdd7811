"""Passes on tensor ops, for every back end."""
