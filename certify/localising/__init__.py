"""Find the first operator at which two results part. See docs/explain.md."""

from certify.localising.search import localise as localise
