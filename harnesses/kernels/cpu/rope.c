/* Rotary position embedding and its table. */
#include "kernels.h"

int certify_rope(void *out, const void *x, const int64_t *positions, const float *table,
                 int64_t rows, int64_t heads, int64_t width, int64_t row_stride,
                 int64_t head_stride, int64_t length, int64_t table_stride, int64_t dtype,
                 int64_t threads) {
    for (int64_t row = 0; row < rows; row++)
        if (positions[row] < 0 || positions[row] >= length) return BAD_INDEX;
    int64_t half = width / 2;
#pragma omp parallel for collapse(2) num_threads(threads_for(rows * heads * width, threads))
    for (int64_t row = 0; row < rows; row++)
        for (int64_t head = 0; head < heads; head++)
            for (int64_t start = 0; start < half; start += CHUNK) {
                float low[CHUNK], high[CHUNK];
                const float *cosine = table + positions[row] * table_stride + start;
                const float *sine = cosine + half;
                int64_t count = min(CHUNK, half - start);
                int64_t from = row * row_stride + head * head_stride + start;
                int64_t to = (row * heads + head) * width + start;
                widen(low, at(x, from, dtype), count, dtype);
                widen(high, at(x, from + half, dtype), count, dtype);
                for (int64_t i = 0; i < count; i++) {
                    float a = low[i], b = high[i];
                    low[i] = a * cosine[i] - b * sine[i];
                    high[i] = b * cosine[i] + a * sine[i];
                }
                narrow(at(out, to, dtype), low, count, dtype);
                narrow(at(out, to + half, dtype), high, count, dtype);
            }
    return OK;
}

/* Taylor series around the nearest multiple of pi / 2, for |angle| < 2^40. */
static void sine_and_cosine(double angle, double *sine, double *cosine) {
    double n = __builtin_floor(angle * 0.6366197723675814 + 0.5);
    double r = __builtin_fma(-n, 1.5707963267948966, angle) - n * 6.123233995736766e-17;
    double s = 1, c = 1;
    UNROLL for (int i = 16; i > 0; i -= 2) {
        s = 1 - s * (r * r * (1.0 / (i * (i + 1))));
        c = 1 - c * (r * r * (1.0 / (i * (i - 1))));
    }
    double quadrants[4] = {s * r, c, -(s * r), -c};
    *sine = quadrants[(int64_t)n & 3];
    *cosine = quadrants[((int64_t)n + 1) & 3];
}

int certify_rope_table(float *out, const float *frequencies, int64_t length, int64_t half,
                       double scale, int64_t threads) {
#pragma omp parallel for num_threads(threads_for(length * half * 16, threads))
    for (int64_t position = 0; position < length; position++)
        for (int64_t i = 0; i < half; i++) {
            float angle = (float)position * frequencies[i];
            double sine, cosine;
            sine_and_cosine(angle, &sine, &cosine);
            out[position * 2 * half + i] = (float)(cosine * scale);
            out[position * 2 * half + half + i] = (float)(sine * scale);
        }
    return OK;
}
