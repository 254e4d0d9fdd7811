"""The commands of `chip` in binary: the hardware's sizes, their fields, and how they are filled."""
