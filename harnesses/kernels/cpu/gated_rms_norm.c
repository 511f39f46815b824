/* The gated norm. Squares are summed as in rms_norm.c. */
#include "states.h"

INLINE void apply_gate(float *values, const void *gate, int64_t n, int64_t dtype) {
    float gates[CHUNK];
    widen(gates, gate, n, dtype);
    for (int64_t i = 0; i < n; i++) values[i] = silu(gates[i]) * values[i];
}

/* `width` is that of one group. */
int certify_gated_rms_norm(void *out, const void *x, const void *gate, const float *weight,
                           int64_t rows, int64_t groups, int64_t width, int64_t x_stride,
                           int64_t gate_stride, double eps, int64_t after, int64_t dtype,
                           int64_t threads) {
#pragma omp parallel for collapse(2) num_threads(threads_for(rows * groups * width * 8, threads))
    for (int64_t row = 0; row < rows; row++)
        for (int64_t group = 0; group < groups; group++) {
            const void *xs = at(x, row * x_stride + group * width, dtype);
            const void *gates = at(gate, row * gate_stride + group * width, dtype);
            float values[CHUNK];
            f32x8 squares = splat(0);
            for (int64_t start = 0; start < width; start += CHUNK) {
                int64_t count = min(CHUNK, width - start);
                widen(values, at(xs, start, dtype), count, dtype);
                if (!after) apply_gate(values, at(gates, start, dtype), count, dtype);
                for (int64_t i = count; i % LANES; i++) values[i] = 0;
                for (int64_t i = 0; i < count; i += LANES) {
                    f32x8 v = *(f32x8 *)(values + i);
                    squares += v * v;
                }
            }
            float scale = 1.0f / __builtin_sqrtf(sum_lanes(squares) / (float)width + (float)eps);
            for (int64_t start = 0; start < width; start += CHUNK) {
                int64_t count = min(CHUNK, width - start), column = group * width + start;
                widen(values, at(xs, start, dtype), count, dtype);
                if (!after) apply_gate(values, at(gates, start, dtype), count, dtype);
                for (int64_t i = 0; i < count; i++)
                    values[i] = values[i] * scale * weight[column + i];
                if (after) apply_gate(values, at(gates, start, dtype), count, dtype);
                narrow(at(out, row * groups * width + column, dtype), values, count, dtype);
            }
        }
    return OK;
}
