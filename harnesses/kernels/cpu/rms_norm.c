/* RMSNorm. Squares are summed in order into eight lanes, then over a fixed tree. */
#include "kernels.h"

int certify_rms_norm(void *out, const void *x, const void *weight, int64_t rows, int64_t width,
                     int64_t stride, double eps, int64_t dtype, int64_t weight_dtype,
                     int64_t threads) {
#pragma omp parallel for num_threads(threads_for(rows * width, threads))
    for (int64_t row = 0; row < rows; row++) {
        float values[CHUNK], weights[CHUNK];
        f32x8 squares = splat(0);
        for (int64_t start = 0; start < width; start += CHUNK) {
            int64_t count = min(CHUNK, width - start);
            widen(values, at(x, row * stride + start, dtype), count, dtype);
            for (int64_t i = count; i % LANES; i++) values[i] = 0;
            for (int64_t i = 0; i < count; i += LANES) {
                f32x8 v = *(f32x8 *)(values + i);
                squares += v * v;
            }
        }
        float scale = 1.0f / __builtin_sqrtf(sum_lanes(squares) / (float)width + (float)eps);
        for (int64_t start = 0; start < width; start += CHUNK) {
            int64_t count = min(CHUNK, width - start);
            widen(values, at(x, row * stride + start, dtype), count, dtype);
            widen(weights, at(weight, start, weight_dtype), count, weight_dtype);
            for (int64_t i = 0; i < count; i++) values[i] = values[i] * scale * weights[i];
            narrow(at(out, row * width + start, dtype), values, count, dtype);
        }
    }
    return OK;
}
