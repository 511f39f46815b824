/* What the kernels of layers with a recurrent state share. */
#pragma once

#include "kernels.h"

/* Offsets must rise within the tokens, and slots lie inside the state if there is one. */
INLINE int in_range(const int32_t *offsets, const int32_t *slots, int64_t sequences, int64_t tokens,
                    const void *state, int64_t capacity) {
    for (int64_t i = 0; i < sequences; i++) {
        if (offsets[i] < 0 || offsets[i] > offsets[i + 1] || offsets[i + 1] > tokens) return 0;
        if (state && slots && slots[i] >= capacity) return 0;
    }
    return 1;
}

INLINE float read_one(const void *base, int64_t index, int64_t dtype) {
    if (dtype == FP32) return ((const float *)base)[index];
    uint16_t half = ((const uint16_t *)base)[index];
    return dtype == FP16 ? from_fp16(half) : from_bits((uint32_t)half << 16);
}

INLINE float silu(float x) { return x / (1.0f + exp32(-x)); }

INLINE float softplus(float x) {
    return (float)((x > 0 ? x : 0) + log64(1 + exp64(x > 0 ? -x : x)));
}
