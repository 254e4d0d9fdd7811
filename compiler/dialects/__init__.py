"""The nn, looptree and accel dialects."""
