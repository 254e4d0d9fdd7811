"""Passes on loop nests that several back ends share."""
