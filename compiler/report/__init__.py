"""report.json and its renderings."""
