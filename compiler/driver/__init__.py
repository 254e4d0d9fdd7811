"""Pipelines, and the way from a model to a compiled folder."""
