# float32 shows a change of one ULP that BF16 would round away. Sampling truncates, to cover that.
model: {name: tiny-dense}
device: cpu
placement: colocated
precision: {dtype: fp32}
sampling: {temperature: 0.7, top_p: 0.9, top_k: 50, max_new_tokens: 16}
