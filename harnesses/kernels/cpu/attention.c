/* Causal attention with an online softmax.
 *
 * A query folds in its keys one block at a time, and blocks start at multiples of KEY_BLOCK from
 * the start of the sequence. Queries of a tile share the conversion of a block and nothing else.
 * A window moves no block: it gives the keys before it a weight of zero. A sink joins the sum of
 * the weights after the last block.
 */
#include "kernels.h"

#define KEY_BLOCK 32 /* part of the rounding contract */
#define QUERY_TILE 16
#define SPAN (4 * LANES) /* head sizes are padded to a multiple of this */

typedef struct {
    const void *data;
    int64_t page_stride, token_stride, head_stride, width;
} Heads;

typedef struct {
    void *out;
    Heads q, k, v;
    const float *sinks; /* or none */
    const int32_t *query_offsets, *key_lengths, *key_offsets, *block_table;
    int64_t table_stride, page_size, heads, group, dtype;
    int64_t window; /* 0 is none */
    float scale;
} Attention;

typedef struct {
    float peak, total;
} Softmax;

/* The first key in the window of a query whose own key is the last of `seen`. */
INLINE int64_t oldest_key(const Attention *a, int64_t seen) {
    return a->window && seen > a->window ? seen - a->window : 0;
}

static void load_block(float *to, const Attention *a, const Heads *from, int64_t sequence,
                       int64_t head, int64_t start, int64_t count) {
    for (int64_t key = start; key < start + count; key++, to += round_up(from->width, SPAN)) {
        int64_t index = head * from->head_stride;
        if (a->block_table) {
            int64_t page = a->block_table[sequence * a->table_stride + key / a->page_size];
            index += page * from->page_stride + key % a->page_size * from->token_stride;
        } else {
            index += (a->key_offsets[sequence] + key) * from->token_stride;
        }
        widen(to, at(from->data, index, a->dtype), from->width, a->dtype);
    }
}

/* Folds the keys `hidden:visible` of a block into one query's running result. */
static void fold_block(f32x8 *result, Softmax *softmax, const f32x8 *query, const f32x8 *keys,
                       const f32x8 *values, int64_t hidden, int64_t visible, int64_t vectors,
                       int64_t value_vectors, float scale) {
    float weights[KEY_BLOCK];
    for (int64_t key = hidden / 4 * 4; key < visible; key += 4) {
        f32x8 dots[4] = {0};
        for (int64_t i = 0; i < vectors; i++)
            UNROLL for (int j = 0; j < 4; j++)
                dots[j] = fma8(query[i], keys[(key + j) * vectors + i], dots[j]);
        *(f32x4 *)(weights + key) = sum_lanes4(dots[0], dots[1], dots[2], dots[3]) * scale;
    }
    for (int64_t key = 0; key < hidden; key++) weights[key] = -INF;
    for (int64_t key = visible; key < KEY_BLOCK; key++) weights[key] = -INF;

    float peak = softmax->peak;
    for (int64_t key = 0; key < visible; key++) peak = weights[key] > peak ? weights[key] : peak;
    for (int key = 0; key < KEY_BLOCK; key++) weights[key] = exp32(weights[key] - peak);
    f32x8 total = splat(0);
    for (int key = 0; key < KEY_BLOCK; key += LANES) total += *(f32x8 *)(weights + key);
    float decay = exp32(softmax->peak - peak);
    *softmax = (Softmax){peak, softmax->total * decay + sum_lanes(total)};

    for (int64_t i = 0; i < value_vectors; i += 4) {
        f32x8 sums[4];
        UNROLL for (int j = 0; j < 4; j++) sums[j] = result[i + j] * decay;
        for (int64_t key = hidden; key < visible; key++)
            UNROLL for (int j = 0; j < 4; j++)
                sums[j] = fma8(splat(weights[key]), values[key * value_vectors + i + j], sums[j]);
        UNROLL for (int j = 0; j < 4; j++) result[i + j] = sums[j];
    }
}

/* One tile of a sequence's queries, for all the heads that share one key head. */
static int attend(const Attention *a, int64_t sequence, int64_t kv_head, int64_t tile) {
    int64_t first = a->query_offsets[sequence] + tile * QUERY_TILE;
    int64_t end = a->query_offsets[sequence + 1], count = min(QUERY_TILE, end - first);
    int64_t seen_by_first = a->key_lengths[sequence] - (end - first) + 1;
    int64_t seen_by_last = seen_by_first + count - 1;
    if (count <= 0 || seen_by_last <= 0) return OK;

    int64_t padded = round_up(a->k.width, SPAN), v_padded = round_up(a->v.width, SPAN);
    int64_t rows = count * a->group, floats = (rows + KEY_BLOCK) * (padded + v_padded);
    float *queries = allocate(floats + 2 * rows);
    if (!queries) return NO_MEMORY;
    memset(queries, 0, floats * sizeof(float));
    float *results = queries + rows * padded, *keys = results + rows * v_padded;
    float *values = keys + KEY_BLOCK * padded;
    Softmax *softmax = (Softmax *)(queries + floats);

    for (int64_t row = 0; row < rows; row++) {
        int64_t token = first + row / a->group, head = kv_head * a->group + row % a->group;
        int64_t index = token * a->q.token_stride + head * a->q.head_stride;
        widen(queries + row * padded, at(a->q.data, index, a->dtype), a->q.width, a->dtype);
        softmax[row] = (Softmax){-INF, 0};
    }
    int64_t oldest = oldest_key(a, seen_by_first);
    for (int64_t start = oldest - oldest % KEY_BLOCK; start < seen_by_last; start += KEY_BLOCK) {
        int64_t skipped = oldest > start ? oldest - start : 0;
        int64_t from = start + skipped, loaded = min(KEY_BLOCK, seen_by_last - start) - skipped;
        load_block(keys + skipped * padded, a, &a->k, sequence, kv_head, from, loaded);
        load_block(values + skipped * v_padded, a, &a->v, sequence, kv_head, from, loaded);
        for (int64_t row = 0; row < rows; row++) {
            int64_t seen = seen_by_first + row / a->group, visible = min(KEY_BLOCK, seen - start);
            int64_t hidden = oldest_key(a, seen) > start ? oldest_key(a, seen) - start : 0;
            if (visible > hidden)
                fold_block((f32x8 *)(results + row * v_padded), softmax + row,
                           (f32x8 *)(queries + row * padded), (f32x8 *)keys, (f32x8 *)values,
                           hidden, visible, padded / LANES, v_padded / LANES, a->scale);
        }
    }
    for (int64_t row = 0; row < rows; row++) {
        if (seen_by_first + row / a->group <= 0) continue;
        int64_t token = first + row / a->group, head = kv_head * a->group + row % a->group;
        float *result = results + row * v_padded, total = softmax[row].total;
        if (a->sinks) total += exp32(a->sinks[head] - softmax[row].peak);
        for (int64_t i = 0; i < a->v.width; i++) result[i] /= total;
        narrow(at(a->out, (token * a->heads + head) * a->v.width, a->dtype), result, a->v.width,
               a->dtype);
    }
    free(queries);
    return OK;
}

/* `capacity` counts the pages of a paged cache, or else the rows of k. */
static int in_bounds(const Attention *a, int64_t sequence, int64_t tokens, int64_t max_queries,
                     int64_t capacity, int64_t max_pages) {
    int64_t first = a->query_offsets[sequence], end = a->query_offsets[sequence + 1];
    int64_t keys = a->key_lengths[sequence];
    if (end <= first || keys <= 0) return 1;
    if (first < 0 || end > tokens || end - first > max_queries) return 0;
    if (a->key_offsets)
        return a->key_offsets[sequence] >= 0 && a->key_offsets[sequence] + keys <= capacity;
    if (keys > max_pages * a->page_size) return 0;
    const int32_t *pages = a->block_table + sequence * a->table_stride;
    int64_t oldest = oldest_key(a, keys - (end - first) + 1);
    for (int64_t i = oldest / a->page_size; i < ceil_div(keys, a->page_size); i++)
        if (pages[i] < 0 || pages[i] >= capacity) return 0;
    return 1;
}

/* `out` comes filled with zeros. */
int certify_attention(void *out, const void *q, int64_t q_token, int64_t q_head, const void *k,
                      int64_t k_page, int64_t k_token, int64_t k_head, const void *v,
                      int64_t v_page, int64_t v_token, int64_t v_head, const float *sinks,
                      const int32_t *query_offsets, const int32_t *key_lengths,
                      const int32_t *key_offsets, const int32_t *block_table, int64_t table_stride,
                      int64_t max_pages, int64_t page_size, int64_t capacity, int64_t sequences,
                      int64_t max_queries, int64_t tokens, int64_t heads, int64_t kv_heads,
                      int64_t width, int64_t value_width, double scale, int64_t window,
                      int64_t dtype, int64_t threads) {
    Attention a = {
        .out = out,
        .q = {q, 0, q_token, q_head, width},
        .k = {k, k_page, k_token, k_head, width},
        .v = {v, v_page, v_token, v_head, value_width},
        .sinks = sinks,
        .query_offsets = query_offsets,
        .key_lengths = key_lengths,
        .key_offsets = key_offsets,
        .block_table = block_table,
        .table_stride = table_stride,
        .page_size = page_size,
        .heads = heads,
        .group = heads / kv_heads,
        .dtype = dtype,
        .window = window,
        .scale = (float)scale,
    };
    int64_t pairs = 0;
    for (int64_t sequence = 0; sequence < sequences; sequence++) {
        if (!in_bounds(&a, sequence, tokens, max_queries, capacity, max_pages)) return BAD_INDEX;
        int64_t queries = (int64_t)query_offsets[sequence + 1] - query_offsets[sequence];
        pairs += queries * key_lengths[sequence];
    }
    threads = threads_for(pairs * heads * width / 4, threads);

    int64_t tiles = ceil_div(min(max_queries, tokens), QUERY_TILE);
    int status = OK;
#pragma omp parallel for collapse(3) schedule(dynamic) num_threads(threads) reduction(max : status)
    for (int64_t sequence = 0; sequence < sequences; sequence++)
        for (int64_t kv_head = 0; kv_head < kv_heads; kv_head++)
            for (int64_t tile = 0; tile < tiles; tile++)
                status |= attend(&a, sequence, kv_head, tile);
    return status;
}
