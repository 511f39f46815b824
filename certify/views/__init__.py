"""Show results. `run`, `comparison` and `verification` make a `Page`; each format lays one out."""
