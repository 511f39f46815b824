"""Where each rule comes from."""

HOOK = "harnesses.frameworks.verl"
VERL = "verl 0.9.1"
OURS = f"what {HOOK} covers"
