"""The printer that all C-like kernel languages share."""
