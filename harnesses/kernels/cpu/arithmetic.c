/* Conversions and elementary functions that give the same bits on every machine. */
#include "kernels.h"

static const double LN2_HIGH = 6.93147180369123816490e-01, LN2_LOW = 1.90821492927058770002e-10;

INLINE uint16_t to_bf16(float value) {
    uint32_t bits = to_bits(value);
    return value != value ? 0x7fc0u : (bits + 0x7fffu + (bits >> 16 & 1u)) >> 16;
}

INLINE uint16_t to_fp16(float value) {
    uint32_t bits = to_bits(value), rest = bits & 0x7fffffffu;
    uint32_t normal = (rest - (112u << 23) + 0xfffu + (rest >> 13 & 1u)) >> 13;
    /* The spacing of float32 above 0.5 is that of the float16 subnormals. */
    uint32_t subnormal = to_bits(from_bits(rest) + 0.5f) - to_bits(0.5f);
    uint32_t half = rest >= 143u << 23 ? 0x7c00u : rest < 113u << 23 ? subnormal : normal;
    return value != value ? 0x7e00u : half | (bits >> 16 & 0x8000u);
}

void widen(float *restrict to, const void *restrict from, int64_t n, int64_t dtype) {
    const uint16_t *halves = from;
    if (dtype == BF16)
        for (int64_t i = 0; i < n; i++) to[i] = from_bits((uint32_t)halves[i] << 16);
    else if (dtype == FP16)
        for (int64_t i = 0; i < n; i++) to[i] = from_fp16(halves[i]);
    else
        memcpy(to, from, n * sizeof(float));
}

void narrow(void *restrict to, const float *restrict from, int64_t n, int64_t dtype) {
    uint16_t *halves = to;
    uint32_t *words = to;
    if (dtype == BF16)
        for (int64_t i = 0; i < n; i++) halves[i] = to_bf16(from[i]);
    else if (dtype == FP16)
        for (int64_t i = 0; i < n; i++) halves[i] = to_fp16(from[i]);
    else
        for (int64_t i = 0; i < n; i++)
            words[i] = from[i] != from[i] ? 0x7fc00000u : to_bits(from[i]);
}

double exp64(double x) {
    if (x != x) return x;
    if (x < -700) return 0;
    int64_t n = (int64_t)(x * 1.4426950408889634 - 0.5);
    double r = (x - n * LN2_HIGH) - n * LN2_LOW, series = 1, power;
    UNROLL for (int i = 13; i > 0; i--) series = 1 + series * (r * (1.0 / i));
    uint64_t bits = (uint64_t)(n + 1023) << 52;
    memcpy(&power, &bits, sizeof power);
    return series * power;
}

double log64(double x) {
    if (x != x) return x;
    int n;
    double m = __builtin_frexp(x, &n); /* exact */
    if (m < 0.7071067811865476) m *= 2, n--;
    double s = (m - 1) / (m + 1), series = 0; /* log m = 2 atanh s */
    for (int i = 23; i > 0; i -= 2) series = series * (s * s) + 1.0 / i;
    return n * LN2_HIGH + (2 * s * series + n * LN2_LOW);
}

int certify_exp(float *out, const float *x, int64_t n, int64_t threads) {
#pragma omp parallel for num_threads(threads_for(n, threads))
    for (int64_t start = 0; start < n; start += CHUNK) {
        float values[CHUNK];
        int64_t count = min(CHUNK, n - start);
        for (int64_t i = 0; i < count; i++) values[i] = exp32(x[start + i]);
        narrow(out + start, values, count, FP32);
    }
    return OK;
}
