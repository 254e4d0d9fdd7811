"""Programs that call accelerators from the host."""
