"""Run the official vLLM wheel, which has no CPU libraries, on a CPU."""
