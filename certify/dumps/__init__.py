"""Logprobs that a training run recorded: read in batches, screened, tallied and reported."""
