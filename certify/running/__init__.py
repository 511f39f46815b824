"""Running a config: worker processes, the pipeline through them, and the run's folder."""
