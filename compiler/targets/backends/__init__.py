"""One module for each back end: its SETTINGS, and the built-in target that holds their DEFAULTS."""
