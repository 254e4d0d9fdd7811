"""The accelerators that a host calls, and the mappings of operations onto each."""
