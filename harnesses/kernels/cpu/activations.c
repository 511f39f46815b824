/* The activations, each times an optional routing probability. */
#include "kernels.h"

enum { SWIGLU, GEGLU, CLAMPED_SWIGLU, SIGMOID_GATE };

INLINE float gated_value(float g, float u, float limit, int kind) {
    if (kind == SWIGLU) return g / (1.0f + exp32(-g)) * u;
    if (kind == GEGLU) return g / (1.0f + exp32(-((g * g * 0.07135482f + 1.5957692f) * g))) * u;
    if (kind == SIGMOID_GATE) return u / (1.0f + exp32(-g));
    g = g > limit ? limit : g; /* these keep NaN */
    u = u > limit ? limit : u < -limit ? -limit : u;
    return g / (1.0f + exp32(-1.702f * g)) * (u + 1.0f);
}

int certify_gated(void *out, const void *gate, const void *up, const float *probs, int64_t rows,
                  int64_t width, int64_t gate_stride, int64_t up_stride, int64_t kind, double limit,
                  int64_t dtype, int64_t threads) {
#pragma omp parallel for num_threads(threads_for(rows * width * 4, threads))
    for (int64_t row = 0; row < rows; row++)
        for (int64_t start = 0; start < width; start += CHUNK) {
            float g[CHUNK], u[CHUNK], p = probs ? probs[row] : 1.0f;
            int64_t count = min(CHUNK, width - start);
            widen(g, at(gate, row * gate_stride + start, dtype), count, dtype);
            widen(u, at(up, row * up_stride + start, dtype), count, dtype);
            /* Unrolled, so that each kind is a constant to its own copy of the loop. */
            UNROLL for (int each = SWIGLU; each <= SIGMOID_GATE; each++)
                if (each == kind)
                    for (int64_t i = 0; i < count; i++)
                        g[i] = gated_value(g[i], u[i], (float)limit, each) * p;
            narrow(at(out, row * width + start, dtype), g, count, dtype);
        }
    return OK;
}

int certify_squared_relu(void *out, const void *x, const float *probs, int64_t rows, int64_t width,
                         int64_t stride, int64_t dtype, int64_t threads) {
#pragma omp parallel for num_threads(threads_for(rows * width, threads))
    for (int64_t row = 0; row < rows; row++)
        for (int64_t start = 0; start < width; start += CHUNK) {
            float values[CHUNK], p = probs ? probs[row] : 1.0f;
            int64_t count = min(CHUNK, width - start);
            widen(values, at(x, row * stride + start, dtype), count, dtype);
            for (int64_t i = 0; i < count; i++) {
                float positive = values[i] < 0 ? 0 : values[i]; /* keeps NaN */
                values[i] = positive * positive * p;
            }
            narrow(at(out, row * width + start, dtype), values, count, dtype);
        }
    return OK;
}
