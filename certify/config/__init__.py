"""The typed config, and reading it from files and overrides."""
