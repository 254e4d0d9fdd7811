"""What the passes and the emitter of `fpga` both know: the board, and nests as hardware."""
