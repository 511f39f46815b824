"""Check operators by themselves, in a worker that loads no engine and no weights."""
