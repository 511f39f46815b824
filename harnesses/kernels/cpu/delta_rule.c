/* The gated delta rule. Rows of a state, keys and queries are `padded` long, and end in zeros. */
#include "states.h"

static const float EPSILON = 1e-6f;

INLINE float dot(const float *a, const float *b, int64_t padded) {
    f32x8 total = splat(0);
    for (int64_t n = 0; n < padded; n += LANES)
        total = fma8(*(f32x8 *)(a + n), *(f32x8 *)(b + n), total);
    return sum_lanes(total);
}

/* One token of one head. Its results take the place of `values`. */
INLINE void advance(float *restrict h, float *restrict values, const float *q, const float *k,
                    int64_t width, int64_t size, int64_t padded, float decay, float beta) {
    float unit = 1.0f / __builtin_sqrtf(dot(k, k, padded) + EPSILON);
    float scale = 1.0f / __builtin_sqrtf((dot(q, q, padded) + EPSILON) * (float)size);
    float recall = -decay * unit, write = beta * unit;
    for (int64_t p = 0; p < width; p++)
        values[p] = write * __builtin_fmaf(recall, dot(h + p * padded, k, padded), values[p]);
    for (int64_t p = 0; p < width; p++, h += padded) {
        for (int64_t n = 0; n < padded; n += LANES) {
            f32x8 kept = *(f32x8 *)(h + n) * splat(decay);
            *(f32x8 *)(h + n) = fma8(splat(values[p]), *(f32x8 *)(k + n), kept);
        }
        values[p] = dot(h, q, padded) * scale;
    }
}

int certify_delta_rule(void *out, const void *q, int64_t q_row, int64_t q_head, const void *k,
                       int64_t k_row, int64_t k_head, const void *v, int64_t v_row, int64_t v_head,
                       const void *a, int64_t a_row, const void *b, int64_t b_row,
                       const float *a_log, const float *dt_bias, const int32_t *offsets,
                       const int32_t *slots, int64_t sequences, int64_t tokens, int64_t heads,
                       int64_t width, int64_t groups, int64_t size, int64_t dtype, float *state,
                       int64_t capacity, int64_t slot_stride, int64_t threads) {
    if (!in_range(offsets, slots, sequences, tokens, state, capacity)) return BAD_INDEX;
    int64_t padded = round_up(size, LANES), floats = (width + 2) * padded + width;
    int status = OK;
#pragma omp parallel for collapse(2) schedule(dynamic)                                             \
    num_threads(threads_for(tokens * heads * width * size, threads))
    for (int64_t sequence = 0; sequence < sequences; sequence++)
        for (int64_t head = 0; head < heads; head++) {
            int64_t slot = slots ? slots[sequence] : sequence, group = head / (heads / groups);
            if (slot < 0 || offsets[sequence] == offsets[sequence + 1]) continue;
            float *h = allocate(floats);
            if (!h) {
#pragma omp atomic write
                status = NO_MEMORY;
                continue;
            }
            memset(h, 0, floats * sizeof *h);
            float *query = h + width * padded, *key = query + padded, *values = key + padded;
            float *saved = state ? state + slot * slot_stride + head * width * size : NULL;
            for (int64_t p = 0; saved && p < width; p++)
                widen(h + p * padded, saved + p * size, size, FP32);

            float rate = -exp32(a_log[head]);
            for (int64_t row = offsets[sequence]; row < offsets[sequence + 1]; row++) {
                float step = softplus(read_one(a, row * a_row + head, dtype) + dt_bias[head]);
                float beta = 1.0f / (1.0f + exp32(-read_one(b, row * b_row + head, dtype)));
                widen(query, at(q, row * q_row + group * q_head, dtype), size, dtype);
                widen(key, at(k, row * k_row + group * k_head, dtype), size, dtype);
                widen(values, at(v, row * v_row + head * v_head, dtype), width, dtype);
                advance(h, values, query, key, width, size, padded, exp32(rate * step), beta);
                narrow(at(out, (row * heads + head) * width, dtype), values, width, dtype);
            }
            for (int64_t p = 0; saved && p < width; p++)
                narrow(saved + p * size, h + p * padded, size, FP32);
            free(h);
        }
    return status;
}
