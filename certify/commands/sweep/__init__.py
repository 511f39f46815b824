"""Run a config under every combination of some settings, into a signed folder for each."""
