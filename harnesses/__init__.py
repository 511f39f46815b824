"""Engine harnesses, the batch-invariant kernels and the model presets."""
