"""Programs that run on the host, and call accelerators for the operations that those have."""
