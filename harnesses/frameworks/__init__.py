"""The switches that give an RL framework's own job the invariant kernels. See docs/own-job.md."""
