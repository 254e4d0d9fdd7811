"""Finds attention in whichever way a model spells it."""
