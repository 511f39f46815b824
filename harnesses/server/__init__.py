"""A running vLLM or SGLang server, for `generation.url`. Nothing here imports torch."""
