"""`--tune`, for any back end that is `Tunable`: cuts out layers, and measures their candidates."""
