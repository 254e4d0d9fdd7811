"""Each strategy is a function of a `Run`, which it evaluates until the run ends it."""
