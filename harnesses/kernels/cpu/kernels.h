/* Arithmetic shared by the CPU kernels.
 *
 * Every result is a fixed sequence of IEEE operations: reductions use eight logical lanes whatever
 * the hardware's width, nothing is contracted or reassociated, and no libm approximation is called.
 * Element-wise loops are left to the compiler's vectoriser, which cannot change their values.
 *
 * Exported functions take only pointers, int64_t and double (see library.py), end with a thread
 * count and return a status. Strides count elements.
 */
#pragma once

#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 8")
#define LANES 8
#define CHUNK 512 /* elements converted to float32 at a time, on the stack */
#define INF __builtin_inff()

enum { BF16, FP16, FP32, FP64 };
enum { OK, BAD_INDEX, NO_MEMORY };

typedef float f32x8 __attribute__((vector_size(32), aligned(1), may_alias));
typedef float f32x4 __attribute__((vector_size(16), aligned(1), may_alias));
typedef uint32_t u32x8 __attribute__((vector_size(32), aligned(1), may_alias));

INLINE int64_t min(int64_t a, int64_t b) { return a < b ? a : b; }
INLINE int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
INLINE int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }
INLINE int64_t size_of(int64_t dtype) { return dtype == FP64 ? 8 : dtype == FP32 ? 4 : 2; }

INLINE void *at(const void *base, int64_t index, int64_t dtype) {
    return (char *)base + index * size_of(dtype);
}

/* Waking the other threads costs more than a small job does. */
INLINE int threads_for(int64_t work, int64_t threads) { return work < 32768 ? 1 : (int)threads; }

INLINE float *allocate(int64_t floats) {
    return aligned_alloc(64, round_up(floats + 1, 16) * sizeof(float));
}

INLINE float from_bits(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

INLINE uint32_t to_bits(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

INLINE float from_fp16(uint16_t half) {
    uint32_t rest = half & 0x7fffu;
    uint32_t bits = (rest << 13) + (rest >= 0x7c00u ? 224u << 23 : 112u << 23);
    uint32_t subnormal = to_bits((float)(int32_t)rest * 0x1p-24f);
    return from_bits((rest < 0x400u ? subnormal : bits) | (uint32_t)(half & 0x8000u) << 16);
}

/* Exact conversion of n elements to float32. */
void widen(float *restrict to, const void *restrict from, int64_t n, int64_t dtype);

/* Rounds to nearest even. All NaNs become one, since processors differ in the NaN they make. */
void narrow(void *restrict to, const float *restrict from, int64_t n, int64_t dtype);

INLINE f32x8 splat(float x) { return (f32x8){x, x, x, x, x, x, x, x}; }

/* a * b + c, rounded once on every processor. */
INLINE f32x8 fma8(f32x8 a, f32x8 b, f32x8 c) {
#if __has_builtin(__builtin_elementwise_fma)
    return __builtin_elementwise_fma(a, b, c);
#elif defined(__FMA__)
    return __builtin_ia32_vfmaddps256(a, b, c);
#else
    UNROLL for (int i = 0; i < LANES; i++) c[i] = __builtin_fmaf(a[i], b[i], c[i]);
    return c;
#endif
}

INLINE float sum_lanes(f32x8 v) {
    return ((v[0] + v[1]) + (v[2] + v[3])) + ((v[4] + v[5]) + (v[6] + v[7]));
}

#ifdef __clang__
#define SHUFFLE(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define SHUFFLE(a, b, ...) __builtin_shuffle(a, b, (u32x8){__VA_ARGS__})
#endif

INLINE f32x8 add_pairs(f32x8 a, f32x8 b) {
    return SHUFFLE(a, b, 0, 2, 8, 10, 4, 6, 12, 14) + SHUFFLE(a, b, 1, 3, 9, 11, 5, 7, 13, 15);
}

/* sum_lanes of four vectors at once. */
INLINE f32x4 sum_lanes4(f32x8 a, f32x8 b, f32x8 c, f32x8 d) {
    f32x8 v = add_pairs(add_pairs(a, b), add_pairs(c, d));
    return (f32x4){v[0], v[1], v[2], v[3]} + (f32x4){v[4], v[5], v[6], v[7]};
}

/* e^x within 2 ULPs; exactly 1 at 0. Results near the subnormals, which are slow, become 0. */
INLINE float exp32(float x) {
    const float magic = 0x1.8p23f; /* adding it leaves the nearest integer in the low bits */
    float clamped = x < -86.5f ? -86.5f : x;
    clamped = clamped > 89.0f ? 89.0f : clamped;
    float shifted = clamped * 1.44269504f + magic;
    float n = shifted - magic;
    float r = (clamped - n * 0.693359375f) + n * 2.12194440e-4f;
    float p = 1.0f / 5040;
    p = p * r + 1.0f / 720;
    p = p * r + 1.0f / 120;
    p = p * r + 1.0f / 24;
    p = p * r + 1.0f / 6;
    p = p * r + 0.5f;
    p = (p * (r * r) + r) + 1.0f;
    /* 2^n in two steps, because 2^128 is not a float32. */
    float result = (p * 2.0f) * from_bits((to_bits(shifted) + 126u) << 23);
    return x < -86.5f ? 0.0f : result;
}

double exp64(double x); /* for x <= 0 */
double log64(double x); /* for normal x > 0 */
