# The full shape of Nemotron-3-Nano-30B-A3B, with synthetic weights: about 63 GB in BF16.
model:
  name: nemotron-3-nano
