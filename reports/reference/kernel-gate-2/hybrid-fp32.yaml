# The Mamba kernels, the sigmoid router and squared ReLU.
model: {name: tiny-hybrid}
device: cpu
placement: colocated
precision: {dtype: fp32}
sampling: {max_new_tokens: 16}
