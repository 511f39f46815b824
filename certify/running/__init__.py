"""Worker processes, and the jobs that a run gives them."""
