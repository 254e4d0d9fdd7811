"""Instruction-level abstractions (ILAs): their language, evaluators and models."""
