"""Compare runs: does parity still hold, did the bits move, and what changed?"""
