"""From evidence to counts, metrics and a verdict. NumPy only, so that `verify` stays light."""
