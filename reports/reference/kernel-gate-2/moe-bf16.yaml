# Where each kernel rounds, which float32 cannot show.
model: {name: tiny-moe}
device: cpu
placement: colocated
sampling: {max_new_tokens: 16}
