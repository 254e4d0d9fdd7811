"""What the passes and the emitter of `opencl` both know: its settings and the device."""
