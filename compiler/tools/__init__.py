"""What the commands do: check, evaluate, diagnose, verify, sweep and prune."""
