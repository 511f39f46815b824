"""What the readers of recorded logprobs share."""
