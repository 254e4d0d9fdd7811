"""The passes that map a network onto one systolic engine, and what reads nests for the models."""
