"""Certify that generation and training compute the same logprobs, bit for bit."""
