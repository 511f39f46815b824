/* MXFP8 blocks of 32 BF16 values. gpu/mxfp8.py takes the same steps, and says why they are exact. */
#include "kernels.h"

#define BLOCK 32

/* Where a block's scale lies, for a row that counts through all matrices. */
INLINE int64_t scale_place(int64_t row, int64_t column, int64_t height, int64_t width) {
    int64_t matrix = row / height, own = row % height;
    int64_t tile = (matrix * ceil_div(height, 128) + own / 128) * ceil_div(width, 4) + column / 4;
    return tile * 512 + own % 32 * 16 + own % 128 / 32 * 4 + column % 4;
}

/* Returns the scale's byte. */
INLINE uint8_t encode(uint8_t *restrict bytes, const uint16_t *restrict x) {
    uint16_t largest = 0;
    for (int i = 0; i < BLOCK; i++) largest = (x[i] & 0x7fff) > largest ? x[i] & 0x7fff : largest;
    int32_t scale = (((int32_t)min(largest, 0x7f80) + 0x1f) >> 7) - 8;
    scale = scale < 1 ? 1 : scale;
    float inverse = from_bits((uint32_t)(254 - scale) << 23);
    for (int i = 0; i < BLOCK; i++) {
        float scaled = from_bits((x[i] & 0x7fffu) << 16) * inverse;
        uint32_t binade = to_bits(scaled) >> 23;
        float large = from_bits(((binade < 121 ? 121 : binade) + 20) << 23);
        bytes[i] = (to_bits((scaled + large - large) * 0x1p-120f) >> 20 & 0x7f) | (x[i] >> 8 & 0x80);
    }
    return largest == 0 ? 0 : largest >= 0x7f80 ? 255 : scale;
}

INLINE void decode(uint16_t *restrict out, const uint8_t *restrict bytes, uint32_t scale) {
    for (int i = 0; i < BLOCK; i++) {
        float value = from_bits((bytes[i] & 0x7fu) << 20) * 0x1p120f * from_bits(scale << 23);
        out[i] = to_bits(value) >> 16 | (bytes[i] & 0x80) << 8;
    }
}

int certify_round_to_mxfp8(uint16_t *out, const uint16_t *x, int64_t blocks, int64_t threads) {
#pragma omp parallel for num_threads(threads_for(blocks * BLOCK, threads))
    for (int64_t block = 0; block < blocks; block++) {
        uint8_t bytes[BLOCK];
        uint8_t scale = encode(bytes, x + block * BLOCK);
        decode(out + block * BLOCK, bytes, scale);
    }
    return OK;
}

int certify_quantise(uint8_t *data, uint8_t *scales, const uint16_t *x, const int64_t *places,
                     int64_t rows, int64_t height, int64_t width, int64_t threads) {
    for (int64_t row = 0; places && row < rows; row++)
        if (places[row] < 0 || places[row] >= height) return BAD_INDEX;
#pragma omp parallel for num_threads(threads_for(rows * width * BLOCK, threads))
    for (int64_t row = 0; row < rows; row++) {
        int64_t to = places ? places[row] : row;
        for (int64_t column = 0; column < width; column++)
            scales[scale_place(to, column, height, width)] =
                encode(data + (to * width + column) * BLOCK, x + (row * width + column) * BLOCK);
    }
    return OK;
}

int certify_dequantise(uint16_t *out, const uint8_t *data, const uint8_t *scales, int64_t rows,
                       int64_t height, int64_t width, int64_t threads) {
#pragma omp parallel for num_threads(threads_for(rows * width * BLOCK, threads))
    for (int64_t row = 0; row < rows; row++)
        for (int64_t column = 0; column < width; column++) {
            int64_t start = (row * width + column) * BLOCK;
            decode(out + start, data + start, scales[scale_place(row, column, height, width)]);
        }
    return OK;
}
