"""Read settings from files and overrides, and check them against the schema."""
