"""Sign a run's folder, and verify it: an in-toto statement, as DSSE, in a Sigstore bundle."""
