"""What every layer shares. It imports nothing else of `certify`."""
