"""Back ends: they spell fully scheduled IR as programs, and decide nothing."""
