/* The float64 sum of a row's expert outputs, in slot order. */
#include "kernels.h"

int certify_combine(void *out, const void *outputs, int64_t rows, int64_t slots, int64_t width,
                    int64_t row_stride, int64_t slot_stride, int64_t dtype, int64_t threads) {
#pragma omp parallel for num_threads(threads_for(rows * slots * width, threads))
    for (int64_t row = 0; row < rows; row++)
        for (int64_t start = 0; start < width; start += CHUNK) {
            float values[CHUNK];
            double sums[CHUNK] = {0};
            int64_t count = min(CHUNK, width - start);
            for (int64_t slot = 0; slot < slots; slot++) {
                int64_t index = row * row_stride + slot * slot_stride + start;
                widen(values, at(outputs, index, dtype), count, dtype);
                for (int64_t i = 0; i < count; i++) sums[i] += values[i];
            }
            for (int64_t i = 0; i < count; i++) values[i] = (float)sums[i];
            narrow(at(out, row * width + start, dtype), values, count, dtype);
        }
    return OK;
}
