"""From model files to the nn dialect."""
