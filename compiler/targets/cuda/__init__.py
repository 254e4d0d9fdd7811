"""What the passes and the emitter of `cuda` both know: the GPU, and the layouts on it."""
