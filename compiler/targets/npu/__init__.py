"""What the passes and the emitter of `npu` both know: its settings and its memories."""
