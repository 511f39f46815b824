"""What can be said of a config without loading a model."""
