"""Schedules loop nests for a scratchpad accelerator, and lowers them to its commands."""
