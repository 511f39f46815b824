/* The causal convolution, and Mamba2's scan. */
#include "states.h"

/* Some channels of one sequence. `rows` is its first new row, and `state` may be null. */
typedef struct {
    const void *rows, *state;
    int64_t count, stride, dtype, kept, channel_stride, age_stride, state_dtype;
} History;

/* The inputs at a time counted from the first new row. Earlier ones come from the state. */
INLINE void recall(float *inputs, const History *it, int64_t time) {
    if (time >= 0) {
        widen(inputs, at(it->rows, time * it->stride, it->dtype), it->count, it->dtype);
        return;
    }
    for (int64_t i = 0; i < it->count; i++) {
        int64_t index = i * it->channel_stride + (it->kept + time) * it->age_stride;
        inputs[i] = it->state ? read_one(it->state, index, it->state_dtype) : 0;
    }
}

/* `taps` is [window, channels]. */
int certify_causal_conv(void *out, const void *x, const float *taps, const float *bias,
                        const int32_t *offsets, const int32_t *slots, int64_t sequences,
                        int64_t tokens, int64_t channels, int64_t window, int64_t stride,
                        int64_t dtype, void *state, int64_t capacity, int64_t kept,
                        int64_t slot_stride, int64_t channel_stride, int64_t age_stride,
                        int64_t state_dtype, int64_t threads) {
    if (!in_range(offsets, slots, sequences, tokens, state, capacity)) return BAD_INDEX;
#pragma omp parallel for collapse(2) num_threads(threads_for(tokens * channels * 8, threads))
    for (int64_t sequence = 0; sequence < sequences; sequence++)
        for (int64_t first = 0; first < channels; first += CHUNK) {
            int64_t slot = slots ? slots[sequence] : sequence, start = offsets[sequence];
            int64_t length = offsets[sequence + 1] - start, count = min(CHUNK, channels - first);
            int64_t place = slot * slot_stride + first * channel_stride;
            if (slot < 0 || !length) continue;
            void *saved = state ? at(state, place, state_dtype) : NULL;
            History history = {at(x, start * stride + first, dtype), saved, count, stride, dtype,
                               kept, channel_stride, age_stride, state_dtype};
            float sums[CHUNK], inputs[CHUNK];
            for (int64_t time = 0; time < length; time++) {
                for (int64_t i = 0; i < count; i++) sums[i] = bias ? bias[first + i] : 0;
                for (int64_t tap = 0; tap < window; tap++) {
                    recall(inputs, &history, time - (window - 1) + tap);
                    const float *weights = taps + tap * channels + first;
                    for (int64_t i = 0; i < count; i++) sums[i] += inputs[i] * weights[i];
                }
                for (int64_t i = 0; i < count; i++) sums[i] = silu(sums[i]);
                narrow(at(out, (start + time) * channels + first, dtype), sums, count, dtype);
            }
            /* Oldest first, so that each entry is read before it is overwritten. */
            for (int64_t entry = 0; state && entry < kept; entry++) {
                recall(inputs, &history, length - kept + entry);
                for (int64_t i = 0; i < count; i++) {
                    int64_t index = i * channel_stride + entry * age_stride;
                    narrow(at(saved, index, state_dtype), inputs + i, 1, state_dtype);
                }
            }
        }
    return OK;
}

/* One token of one head. Rows of `h` are `padded` long, and `b` and `c` are zero past their end. */
INLINE void advance(float *restrict h, float *restrict values, const float *b, const float *c,
                    int64_t width, int64_t padded, float step, float decay, float skip) {
    for (int64_t p = 0; p < width; p++, h += padded) {
        f32x8 input = splat(step * values[p]), total = splat(0);
        for (int64_t n = 0; n < padded; n += LANES) {
            f32x8 next = fma8(*(f32x8 *)(h + n), splat(decay), input * *(f32x8 *)(b + n));
            *(f32x8 *)(h + n) = next;
            total += next * *(f32x8 *)(c + n);
        }
        values[p] = sum_lanes(total) + skip * values[p];
    }
}

int certify_mamba_scan(void *out, const void *x, int64_t x_row, int64_t x_head, const void *dt,
                       int64_t dt_row, const void *b, int64_t b_row, int64_t b_group, const void *c,
                       int64_t c_row, int64_t c_group, const float *a_log, const float *d,
                       const float *dt_bias, const int32_t *offsets, const int32_t *slots,
                       int64_t sequences, int64_t tokens, int64_t heads, int64_t width,
                       int64_t groups, int64_t size, int64_t dtype, float *state, int64_t capacity,
                       int64_t slot_stride, int64_t threads) {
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
            float *into = h + width * padded, *from = into + padded, *values = from + padded;
            float *saved = state ? state + slot * slot_stride + head * width * size : NULL;
            for (int64_t p = 0; saved && p < width; p++)
                widen(h + p * padded, saved + p * size, size, FP32);

            float rate = -exp32(a_log[head]);
            for (int64_t row = offsets[sequence]; row < offsets[sequence + 1]; row++) {
                float step = softplus(read_one(dt, row * dt_row + head, dtype) + dt_bias[head]);
                widen(values, at(x, row * x_row + head * x_head, dtype), width, dtype);
                widen(into, at(b, row * b_row + group * b_group, dtype), size, dtype);
                widen(from, at(c, row * c_row + group * c_group, dtype), size, dtype);
                advance(h, values, into, from, width, padded, step, exp32(rate * step), d[head]);
                narrow(at(out, (row * heads + head) * width, dtype), values, width, dtype);
            }
            for (int64_t p = 0; saved && p < width; p++)
                narrow(saved + p * size, h + p * padded, size, FP32);
            free(h);
        }
    return status;
}
