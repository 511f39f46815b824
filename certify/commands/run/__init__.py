"""Take a config through the pipeline, to a signed folder."""
