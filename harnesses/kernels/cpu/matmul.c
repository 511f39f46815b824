/* x @ weight.T, reading the weight where it lies.
 *
 * Each output is one dot product: K is walked in order into eight lanes, which are then added over
 * a fixed tree. Tiles and threads decide only which outputs are computed together.
 */
#include "vectors.h"

#define TILE_ROWS (FOLD * TILE_VECTORS)
#define TILE_COLUMNS 4
#define STEP (2 * LANES)
#define STRIP 64           /* columns that are rounded and stored together */
#define BLOCK_FLOATS 65536 /* how much of x is kept in the L2 cache */
#define MAX_BLOCK_ROWS 96

typedef struct {
    void *out;
    const void *x, *weight, *bias;
    int64_t rows, columns, depth, x_stride, weight_stride, dtype, bias_dtype, out_dtype;
} Product;

/* The last, partial step of a row, padded with zeros. */
static void pad_step(float to[STEP], const void *row, int64_t depth, int dtype) {
    memset(to, 0, STEP * sizeof(float));
    memcpy(to, at(row, depth - depth % STEP, dtype), depth % STEP * size_of(dtype));
}

/* A row of x as float32 in lane order, interleaved with the other rows of its tile. */
INLINE void pack_row(f32x8 *to, const void *row, int64_t depth, int dtype) {
    float tail[STEP];
    pad_step(tail, row, depth, dtype);
    for (int64_t k = 0; k < depth; k += STEP, to += 2 * TILE_ROWS) {
        const void *step = k + STEP <= depth ? at(row, k, dtype) : tail;
        to[0] = load_half(step, 0, dtype);
        to[TILE_ROWS] = load_half(step, 1, dtype);
    }
}

INLINE void accumulate(Vector sums[TILE_VECTORS][TILE_COLUMNS], const Vector *x,
                       const void *const weights[TILE_COLUMNS], int64_t k, int height, int dtype) {
    UNROLL for (int half = 0; half < 2; half++) {
        Vector rows[TILE_VECTORS];
        UNROLL for (int r = 0; r < height; r++) rows[r] = in_register(x[half * TILE_VECTORS + r]);
        UNROLL for (int c = 0; c < TILE_COLUMNS; c++) {
            Vector w = load_for_rows(at(weights[c], k, dtype), half, dtype);
            UNROLL for (int r = 0; r < height; r++)
                sums[r][c] = multiply_add(rows[r], w, sums[r][c]);
        }
        /* Reloading the weights is cheaper than the spills that keeping them would cause. */
        __asm__ volatile("" ::: "memory");
    }
}

/* `height` counts vectors. */
INLINE void tile(float *out, const Vector *x, const void *const weights[TILE_COLUMNS],
                 const void *const tails[TILE_COLUMNS], const void *ahead, int64_t depth,
                 int height, int dtype) {
    Vector sums[TILE_VECTORS][TILE_COLUMNS];
    const void *from[TILE_COLUMNS];
    UNROLL for (int c = 0; c < TILE_COLUMNS; c++) {
        from[c] = weights[c];
        UNROLL for (int r = 0; r < height; r++) sums[r][c] = (Vector){0};
    }
    int64_t k = 0;
    for (; k + STEP <= depth; k += STEP, x += 2 * TILE_VECTORS) {
        UNROLL for (int line = 0; line < size_of(dtype); line++)
            __builtin_prefetch((char *)at(ahead, k * TILE_COLUMNS, dtype) + 64 * line, 0, 2);
        accumulate(sums, x, from, k, height, dtype);
    }
    if (k < depth) accumulate(sums, x, tails, 0, height, dtype);
    UNROLL for (int r = 0; r < height; r++) store_sums(out + r * FOLD * STRIP, STRIP, sums[r]);
}

/* Up to STRIP columns of the packed rows, as float32. */
INLINE void strip(float *out, const Product *p, const f32x8 *packed, int64_t rows, int64_t first,
                  int64_t last, int dtype) {
    int64_t depth = p->depth, vectors = round_up(depth, STEP) / LANES;
    for (int64_t column = first; column < last; column += TILE_COLUMNS) {
        const void *weights[TILE_COLUMNS], *tails[TILE_COLUMNS];
        float padded[TILE_COLUMNS][STEP];
        for (int c = 0; c < TILE_COLUMNS; c++) {
            weights[c] = at(p->weight, min(column + c, last - 1) * p->weight_stride, dtype);
            tails[c] = padded[c];
            if (depth % STEP) pad_step(padded[c], weights[c], depth, dtype);
        }
        const void *ahead = at(weights[0], TILE_COLUMNS * p->weight_stride, dtype);
        for (int64_t row = 0; row < rows; row += TILE_ROWS) {
            float *to = out + row * STRIP + column - first;
            const Vector *x = (const Vector *)(packed + row * vectors);
            /* Unrolled, so that each height is a constant to its own copy of the tile. */
            UNROLL for (int height = 1; height <= TILE_VECTORS; height++)
                if (height == min(ceil_div(rows - row, FOLD), TILE_VECTORS))
                    tile(to, x, weights, tails, ahead, depth, height, dtype);
        }
    }
}

INLINE int multiply_as(const Product *p, int64_t first, int64_t last, int dtype) {
    int64_t vectors = round_up(p->depth, STEP) / LANES;
    int64_t block = min(MAX_BLOCK_ROWS, round_up(BLOCK_FLOATS / (p->depth + 1) + 1, 12));
    f32x8 *packed = (f32x8 *)allocate(round_up(min(block, p->rows), TILE_ROWS) * vectors * LANES);
    if (!packed) return NO_MEMORY;
    float sums[MAX_BLOCK_ROWS * STRIP], bias[STRIP];
    for (int64_t top = 0; top < p->rows; top += block) {
        int64_t rows = min(block, p->rows - top);
        /* The last row repeats to fill its vector. */
        for (int64_t r = 0; r < round_up(rows, FOLD); r++)
            pack_row(packed + (r - r % TILE_ROWS) * vectors + r % TILE_ROWS,
                     at(p->x, (top + min(r, rows - 1)) * p->x_stride, dtype), p->depth, dtype);
        for (int64_t left = first; left < last; left += STRIP) {
            int64_t width = min(STRIP, last - left);
            strip(sums, p, packed, rows, left, left + width, dtype);
            if (p->bias) widen(bias, at(p->bias, left, p->bias_dtype), width, p->bias_dtype);
            for (int64_t r = 0; r < rows; r++) {
                float *row = sums + r * STRIP;
                if (p->bias)
                    for (int64_t c = 0; c < width; c++) row[c] += bias[c];
                narrow(at(p->out, (top + r) * p->columns + left, p->out_dtype), row, width,
                       p->out_dtype);
            }
        }
    }
    free(packed);
    return OK;
}

/* A product of two float32 values is exact in float64, so this needs no fused multiply-add. */
static int multiply_in_float64(const Product *p, int64_t first, int64_t last) {
    int64_t padded = round_up(p->depth, LANES);
    float *x = calloc(2 * padded + 1, sizeof(float));
    if (!x) return NO_MEMORY;
    float *w = x + padded, bias = 0;
    for (int64_t column = first; column < last; column++) {
        widen(w, at(p->weight, column * p->weight_stride, p->dtype), p->depth, p->dtype);
        if (p->bias) widen(&bias, at(p->bias, column, p->bias_dtype), 1, p->bias_dtype);
        for (int64_t row = 0; row < p->rows; row++) {
            widen(x, at(p->x, row * p->x_stride, p->dtype), p->depth, p->dtype);
            double lanes[LANES] = {0}, sum = 0;
            for (int64_t k = 0; k < padded; k += LANES)
                for (int i = 0; i < LANES; i++) lanes[i] += (double)x[k + i] * w[k + i];
            for (int i = 0; i < LANES; i++) sum += lanes[i];
            ((double *)p->out)[row * p->columns + column] = sum + bias;
        }
    }
    free(x);
    return OK;
}

/* Computes one of `shares` ranges of columns. */
static int multiply(const Product *p, int64_t share, int64_t shares) {
    int64_t width = round_up(ceil_div(p->columns, shares), TILE_COLUMNS);
    int64_t first = share * width, last = min(first + width, p->columns);
    if (first >= last || p->rows == 0) return OK;
    if (p->out_dtype == FP64) return multiply_in_float64(p, first, last);
    if (p->dtype == BF16) return multiply_as(p, first, last, BF16);
    if (p->dtype == FP16) return multiply_as(p, first, last, FP16);
    return multiply_as(p, first, last, FP32);
}

int certify_matmul(void *out, const void *x, const void *weight, const void *bias, int64_t rows,
                   int64_t columns, int64_t depth, int64_t x_stride, int64_t weight_stride,
                   int64_t dtype, int64_t bias_dtype, int64_t out_dtype, int64_t threads) {
    Product p = {out,   x,        weight,        bias,  rows,       columns,
                 depth, x_stride, weight_stride, dtype, bias_dtype, out_dtype};
    int status = OK, shares = threads_for(rows * columns * depth / 4, threads);
#pragma omp parallel for num_threads(shares) reduction(max : status)
    for (int share = 0; share < shares; share++) status |= multiply(&p, share, shares);
    return status;
}

int certify_grouped_matmul(void *out, const void *x, const void *weight, const int32_t *offsets,
                           const void *bias, int64_t experts, int64_t rows, int64_t columns,
                           int64_t depth, int64_t x_stride, int64_t expert_stride,
                           int64_t weight_stride, int64_t dtype, int64_t bias_dtype,
                           int64_t threads) {
    for (int64_t e = 0; e <= experts; e++)
        if (offsets[e] < (e ? offsets[e - 1] : 0) || offsets[e] > rows) return BAD_INDEX;
    int status = OK, shares = threads_for(rows * columns * depth / 4, threads);
#pragma omp parallel for num_threads(shares) reduction(max : status)
    for (int share = 0; share < shares; share++)
        for (int64_t e = 0; e < experts; e++) {
            Product p = {
                .out = at(out, offsets[e] * columns, dtype),
                .x = at(x, offsets[e] * x_stride, dtype),
                .weight = at(weight, e * expert_stride, dtype),
                .bias = bias ? at(bias, e * columns, bias_dtype) : NULL,
                .rows = offsets[e + 1] - offsets[e],
                .columns = columns,
                .depth = depth,
                .x_stride = x_stride,
                .weight_stride = weight_stride,
                .dtype = dtype,
                .bias_dtype = bias_dtype,
                .out_dtype = dtype,
            };
            status |= multiply(&p, share, shares);
        }
    return status;
}
