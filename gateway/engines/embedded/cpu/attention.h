// Attention under any mask, forward and backward. attention.py describes its tiles.
//
// A tile's queries, times the query heads that share a key head, lie across the vector lanes. So a key is read once for
// them all and where it lies, and the softmax runs down the lanes.
#pragma once
#include <math.h>
#include <string.h>

#include "vectors.h"

enum { KEYS_AT_ONCE = 96, MAX_WIDTH = 256 };

typedef struct {
    long count;
    const int64_t *first_query, *first_key;  // of each tile, and then the end of the last
    const int32_t *keys;
    const int32_t *seen_by;  // for each of `keys`, a bit for each of its tile's queries
} Tiles;

typedef struct {
    Tiles tiles;
    long key_heads, group, width, slots;
    float scale;
    float *queries, *output;  // [query, key head, group, width]
    float *keys_values;       // [2, key head, slot, width]
    float *log_sums;          // [query, key head, group]: the softmax's denominators, for the backward pass
} Attention;

typedef union {
    float lane[PANEL];
    Vector half[2];
} __attribute__((aligned(4 * LANES))) Lanes;

// One tile, for one key head.
typedef struct {
    long lanes, key_count;
    int32_t rows[PANEL];       // of each lane, in `queries` taken as [row, width]
    int32_t query_bit[PANEL];  // of each lane, in `seen_by`
    const int32_t *keys, *seen_by;
    long keys_at, values_at;  // where its head begins in `keys_values`
} Tile;

static Tile tile_of(const Attention *a, long index, long head) {
    long first_query = a->tiles.first_query[index];
    long first_key = a->tiles.first_key[index];
    Tile tile = {
        .lanes = (a->tiles.first_query[index + 1] - first_query) * a->group,
        .key_count = a->tiles.first_key[index + 1] - first_key,
        .keys = a->tiles.keys + first_key,
        .seen_by = a->tiles.seen_by + first_key,
        .keys_at = head * a->slots * a->width,
        .values_at = (a->key_heads + head) * a->slots * a->width,
    };
    for (long lane = 0; lane < tile.lanes; lane++) {
        long query = lane / a->group;
        tile.rows[lane] = ((first_query + query) * a->key_heads + head) * a->group + lane % a->group;
        tile.query_bit[lane] = 1u << query;
    }
    return tile;
}

static void into_lanes(Lanes *columns, const float *rows, const Tile *tile, long width, float scale) {
    memset(columns, 0, width * sizeof(Lanes));
    for (long lane = 0; lane < tile->lanes; lane++)
        for (long at = 0; at < width; at++) columns[at].lane[lane] = rows[tile->rows[lane] * width + at] * scale;
}

// Some of a tile's keys, and the range of lanes that see any of them. Other lanes are left out of the work.
typedef struct {
    long count, width;
    const int32_t *slots, *seen_by;
    long first_lane, lanes;
    int first_half, last_half;
} Chunk;

static Chunk chunk_of(const Attention *a, const Tile *tile, long first) {
    Chunk chunk = {smaller(KEYS_AT_ONCE, tile->key_count - first), a->width, tile->keys + first, tile->seen_by + first};
    uint32_t queries = 0;
    for (long key = 0; key < chunk.count; key++) queries |= chunk.seen_by[key];
    long end_lane = (32 - __builtin_clz(queries)) * a->group;
    chunk.first_lane = __builtin_ctz(queries) * a->group;
    chunk.lanes = end_lane - chunk.first_lane;
    chunk.first_half = chunk.first_lane / LANES;
    chunk.last_half = (end_lane - 1) / LANES;
    return chunk;
}

// scores[key, lane] = by_slot[key] . columns[:, lane]
static void score(Lanes *scores, const float *by_slot, const Lanes *columns, const Chunk *chunk) {
    Product product = {
        .out = {scores->lane + chunk->first_half * LANES, PANEL},
        .left = {by_slot, chunk->width, chunk->slots},
        .right = {columns->lane + chunk->first_half * LANES, PANEL},
        .rows = chunk->count,
        .depth = chunk->width,
    };
    if (chunk->first_half == chunk->last_half) {
        product.is_half = true;
        multiply(product);
    } else {
        multiply(product);
    }
}

// by_row[lane] += the sum over keys of weights[key, lane] * by_slot[key]
static void add_to_lanes(float *by_row, const Lanes *weights, const float *by_slot, const Tile *tile,
                         const Chunk *chunk) {
    for (long at = 0; at < chunk->width; at += PANEL) {
        multiply((Product){
            .out = {by_row + at, chunk->width, tile->rows + chunk->first_lane},
            .left = {weights->lane + chunk->first_lane, PANEL},
            .right = {by_slot + at, chunk->width, chunk->slots},
            .rows = chunk->lanes,
            .depth = chunk->count,
            .adds = true,
            .transposes = true,
        });
    }
}

// by_slot[key] += the sum over lanes of weights[key, lane] * by_row[lane]
static void add_to_keys(float *by_slot, const Lanes *weights, const float *by_row, const Tile *tile,
                        const Chunk *chunk) {
    for (long at = 0; at < chunk->width; at += PANEL) {
        multiply((Product){
            .out = {by_slot + at, chunk->width, chunk->slots},
            .left = {weights->lane + chunk->first_lane, PANEL},
            .right = {by_row + at, chunk->width, tile->rows + chunk->first_lane},
            .rows = chunk->count,
            .depth = chunk->lanes,
            .adds = true,
        });
    }
}

INLINE Vector unless_hidden(Vector scores, const Tile *tile, int half, int32_t seen_by) {
    Bits is_seen = (((Bits *)tile->query_bit)[half] & seen_by) != 0;
    return choose(is_seen, scores, repeated(-1e30f));
}

INLINE void prefetch_row(const float *row, long width) {
    for (long at = 0; at < width; at += 16) __builtin_prefetch(row + at, 0, 2);
}

static void attend_tile(const Attention *a, long index, long head) {
    const long width = a->width;
    const Tile tile = tile_of(a, index, head);
    const float *keys = a->keys_values + tile.keys_at;
    const float *values = a->keys_values + tile.values_at;
    const Matrix output = {a->output, width, tile.rows};
    Lanes queries[MAX_WIDTH], weights[KEYS_AT_ONCE], shrink;
    Lanes sums = {0};
    Lanes largest = {.half = {repeated(-1e29f), repeated(-1e29f)}};  // above a hidden score, so that one weighs 0
    into_lanes(queries, a->queries, &tile, width, a->scale);
    for (long lane = 0; lane < tile.lanes; lane++) memset(row_of(output, lane), 0, width * sizeof(float));

    for (long first = 0; first < tile.key_count; first += KEYS_AT_ONCE) {
        const Chunk chunk = chunk_of(a, &tile, first);
        score(weights, keys, queries, &chunk);
        for (int half = chunk.first_half; half <= chunk.last_half; half++) {
            Vector top = largest.half[half];
            for (long key = 0; key < chunk.count; key++) {
                Vector scores = unless_hidden(weights[key].half[half], &tile, half, chunk.seen_by[key]);
                weights[key].half[half] = scores;
                top = choose(scores > top, scores, top);
            }
            shrink.half[half] = exponential(largest.half[half] - top);
            largest.half[half] = top;
            Vector sum = repeated(0);
            for (long key = 0; key < chunk.count; key++) {
                weights[key].half[half] = exponential(weights[key].half[half] - top);
                sum += weights[key].half[half];
                long next = first + KEYS_AT_ONCE + key;
                if (half == chunk.first_half && next < tile.key_count) {
                    prefetch_row(keys + tile.keys[next] * width, width);
                    prefetch_row(values + tile.keys[next] * width, width);
                }
            }
            sums.half[half] = sums.half[half] * shrink.half[half] + sum;
        }
        for (long lane = chunk.first_lane; lane < chunk.first_lane + chunk.lanes; lane++)
            for (long at = 0; at < width; at += LANES) *(Vector *)(row_of(output, lane) + at) *= shrink.lane[lane];
        add_to_lanes(a->output, weights, values, &tile, &chunk);
    }

    for (long lane = 0; lane < tile.lanes; lane++) {
        for (long at = 0; at < width; at += LANES) *(Vector *)(row_of(output, lane) + at) /= sums.lane[lane];
        if (a->log_sums) a->log_sums[tile.rows[lane]] = largest.lane[lane] + logf(sums.lane[lane]);
    }
}

// Every thread of a parallel region calls this.
static void attend_together(const Attention *a) {
#pragma omp for collapse(2) schedule(dynamic)
    for (long head = 0; head < a->key_heads; head++)
        for (long index = 0; index < a->tiles.count; index++) attend_tile(a, index, head);
}

void attend(const Attention *a, int threads) {
#pragma omp parallel num_threads(threads)
    attend_together(a);
}

// Each is shaped as what it is the gradient of. Those of the inputs start at zero.
typedef struct {
    float *output, *queries;
    float *keys_values;  // one copy for each part, so that no two threads add to one
    long parts;
} Gradients;

static void attend_tile_backward(const Attention *a, const Gradients *g, long index, long head, float *key_gradients) {
    const long width = a->width;
    const Tile tile = tile_of(a, index, head);
    Lanes queries[MAX_WIDTH], output_gradients[MAX_WIDTH], weights[KEYS_AT_ONCE], slopes[KEYS_AT_ONCE];
    Lanes log_sums = {0}, mean_slopes = {0};
    into_lanes(queries, a->queries, &tile, width, a->scale);
    into_lanes(output_gradients, g->output, &tile, width, 1);
    for (long lane = 0; lane < tile.lanes; lane++) {
        long row = tile.rows[lane];
        log_sums.lane[lane] = a->log_sums[row];
        mean_slopes.lane[lane] = dot(a->output + row * width, g->output + row * width, width);
    }

    for (long first = 0; first < tile.key_count; first += KEYS_AT_ONCE) {
        const Chunk chunk = chunk_of(a, &tile, first);
        score(weights, a->keys_values + tile.keys_at, queries, &chunk);
        score(slopes, a->keys_values + tile.values_at, output_gradients, &chunk);
        for (int half = chunk.first_half; half <= chunk.last_half; half++) {
            for (long key = 0; key < chunk.count; key++) {
                Vector scores = unless_hidden(weights[key].half[half], &tile, half, chunk.seen_by[key]);
                Vector weight = exponential(scores - log_sums.half[half]);
                weights[key].half[half] = weight;
                slopes[key].half[half] = weight * (slopes[key].half[half] - mean_slopes.half[half]) * a->scale;
            }
        }
        add_to_lanes(g->queries, slopes, a->keys_values + tile.keys_at, &tile, &chunk);
        add_to_keys(key_gradients + tile.keys_at, slopes, a->queries, &tile, &chunk);
        add_to_keys(key_gradients + tile.values_at, weights, g->output, &tile, &chunk);
    }
}

void attend_backward(const Attention *a, const Gradients *g, int threads) {
    long part_size = 2 * a->key_heads * a->slots * a->width;
#pragma omp parallel for collapse(2) schedule(dynamic) num_threads(threads)
    for (long head = 0; head < a->key_heads; head++)
        for (long part = 0; part < g->parts; part++)
            for (long index = part; index < a->tiles.count; index += g->parts)
                attend_tile_backward(a, g, index, head, g->keys_values + part * part_size);
}
