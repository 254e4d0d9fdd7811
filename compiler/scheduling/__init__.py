"""Solvers. Plain problems go in, checked solutions come out, and none knows the IR."""
