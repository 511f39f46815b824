"""Time a stack against the same engine's other stacks."""
