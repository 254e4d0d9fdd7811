"""What a target's Python file uses to describe an accelerator: its ILA and its mappings."""

__all__ = [
    *("Accelerator", "Driver", "Layer", "Mapping", "arranged", "part"),
    *("Ila", "Instruction", "Memory", "Port", "port_instructions"),
    *("ADDRESS", "DATA", "MODE", "Field", "Peek", "choose", "count"),
    *("For", "If", "Let", "Require", "Set", "Write"),
    *("Argument", "Bytes", "Dot", "Fold", "Function", "Lookup", "Pad", "Splat", "Tile"),
    *("dense", "narrow", "select", "shift_right"),
]
