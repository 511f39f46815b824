"""Tally the logprobs that a training run recorded, and judge them."""
