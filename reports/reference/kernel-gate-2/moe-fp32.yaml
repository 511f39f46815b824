# The router, the experts and their combination, with no rounding to hide a change.
model: {name: tiny-moe}
device: cpu
placement: colocated
precision: {dtype: fp32}
sampling: {max_new_tokens: 16}
