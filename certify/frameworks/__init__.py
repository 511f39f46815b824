"""RL frameworks: their recipes as configs, and their dumps as batches."""
