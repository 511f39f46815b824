/* Log-softmax at one token of each row. Float32 exponentials are summed in float64 lanes. */
#include "kernels.h"

#define WIDE (4 * LANES)

/* Converts one chunk of a row, pads it with -inf to a multiple of WIDE, and returns its length. */
static int64_t load_chunk(float *to, const void *row, int64_t start, int64_t width, int64_t dtype) {
    int64_t count = min(CHUNK, width - start);
    widen(to, at(row, start, dtype), count, dtype);
    while (count % WIDE) to[count++] = -INF;
    return count;
}

static float log_softmax_at(const void *row, int64_t token, int64_t width, int64_t dtype) {
    float values[CHUNK], peaks[WIDE], peak = -INF;
    for (int i = 0; i < WIDE; i++) peaks[i] = -INF;
    for (int64_t start = 0; start < width; start += CHUNK) {
        int64_t count = load_chunk(values, row, start, width, dtype);
        for (const float *v = values; v < values + count; v += WIDE)
            for (int i = 0; i < WIDE; i++) peaks[i] = v[i] > peaks[i] ? v[i] : peaks[i];
    }
    for (int i = 0; i < WIDE; i++) peak = peaks[i] > peak ? peaks[i] : peak;

    double totals[WIDE] = {0}, total = 0;
    for (int64_t start = 0; start < width; start += CHUNK) {
        int64_t count = load_chunk(values, row, start, width, dtype);
        for (const float *v = values; v < values + count; v += WIDE)
            for (int i = 0; i < WIDE; i++) totals[i] += exp32(v[i] - peak);
    }
    for (int i = 0; i < WIDE; i++) total += totals[i];

    float logit;
    widen(&logit, at(row, token, dtype), 1, dtype);
    return (float)(((double)logit - peak) - log64(total));
}

int certify_log_softmax_at(float *out, const void *logits, const int64_t *tokens, int64_t rows,
                           int64_t width, int64_t stride, int64_t dtype, int64_t threads) {
    for (int64_t row = 0; row < rows; row++)
        if (tokens[row] < 0 || tokens[row] >= width) return BAD_INDEX;
#pragma omp parallel for num_threads(threads_for(rows * width, threads))
    for (int64_t row = 0; row < rows; row++) {
        float result = log_softmax_at(at(logits, row * stride, dtype), tokens[row], width, dtype);
        narrow(out + row, &result, 1, FP32);
    }
    return OK;
}
