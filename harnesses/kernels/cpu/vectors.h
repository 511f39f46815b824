/* The matmul's registers. Each holds the eight lanes of FOLD rows' dot products, side by side. */
#pragma once

#include "kernels.h"

/* One half of a step's 16 elements. Even and odd BF16 elements come apart in one instruction. */
INLINE f32x8 load_half(const void *step, int half, int dtype) {
    if (dtype == BF16) {
        u32x8 pairs = *(const u32x8 *)step;
        if (half) return (f32x8)(pairs & 0xffff0000u);
        return (f32x8)(pairs << 16);
    }
    const void *from = at(step, half * LANES, dtype);
    if (dtype == FP32) return *(const f32x8 *)from;
#if defined(__F16C__) && __has_builtin(__builtin_ia32_vcvtph2ps256)
    typedef short i16x8 __attribute__((vector_size(16), aligned(1), may_alias));
    return __builtin_ia32_vcvtph2ps256(*(const i16x8 *)from);
#else
    float values[LANES];
    widen(values, from, LANES, FP16);
    return *(f32x8 *)values;
#endif
}

#ifdef __AVX512F__
#include <immintrin.h>

#define FOLD 2
#define TILE_VECTORS 6 /* With four columns and the operands, they fill the 32 registers. */
typedef __m512 Vector;

/* load_half, for each of the rows. */
INLINE Vector load_for_rows(const void *step, int half, int dtype) {
    const void *from = dtype == BF16 ? step : at(step, half * LANES, dtype);
    if (dtype == FP16) return _mm512_cvtph_ps(_mm256_broadcastsi128_si256(_mm_loadu_si128(from)));
    __m512i words = _mm512_broadcast_i64x4(_mm256_loadu_si256(from));
    if (dtype == FP32) return (Vector)words;
    if (half) return (Vector)_mm512_and_si512(words, _mm512_set1_epi32(-65536));
    return (Vector)_mm512_slli_epi32(words, 16);
}

/* GCC would otherwise load it again for each column, and the loads would bound the loop. */
INLINE Vector in_register(Vector v) {
    __asm__("" : "+v"(v));
    return v;
}

INLINE Vector multiply_add(Vector a, Vector b, Vector c) { return _mm512_fmadd_ps(a, b, c); }

INLINE Vector add_neighbours(Vector a, Vector b) {
    return _mm512_shuffle_ps(a, b, 0x88) + _mm512_shuffle_ps(a, b, 0xdd);
}

/* sum_lanes4 for each of the rows, which lie `stride` apart in `out`. */
INLINE void store_sums(float *out, int64_t stride, const Vector sums[4]) {
    Vector v = add_neighbours(add_neighbours(sums[0], sums[1]), add_neighbours(sums[2], sums[3]));
    v += _mm512_shuffle_f32x4(v, v, 0xb1);
    _mm_storeu_ps(out, _mm512_castps512_ps128(v));
    _mm_storeu_ps(out + stride, _mm512_extractf32x4_ps(v, 2));
}
#else
#define FOLD 1
#define TILE_VECTORS 3 /* AVX2 has 16 registers. */
typedef f32x8 Vector;

INLINE Vector load_for_rows(const void *step, int half, int dtype) {
    return load_half(step, half, dtype);
}

INLINE Vector in_register(Vector v) { return v; }
INLINE Vector multiply_add(Vector a, Vector b, Vector c) { return fma8(a, b, c); }

INLINE void store_sums(float *out, int64_t stride, const Vector sums[4]) {
    *(f32x4 *)out = sum_lanes4(sums[0], sums[1], sums[2], sums[3]);
}
#endif
