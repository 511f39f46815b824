# A four-layer GPT-OSS with synthetic weights: sinks, windows and biased experts. No download.
model:
  name: tiny-gpt-oss
