# A real mixture-of-experts checkpoint that is small enough for a CPU.
model:
  name: ibm-granite/granite-3.1-1b-a400m-instruct
