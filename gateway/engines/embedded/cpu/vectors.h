// Vectors of the machine's own width, and the one matrix product that every kernel is made of.
#pragma once
#include <stdbool.h>
#include <stdint.h>

// ROWS is how many rows of a product fit the registers.
#if defined(__AVX512F__)
enum { LANES = 16, ROWS = 8 };
#elif defined(__AVX__)
enum { LANES = 8, ROWS = 6 };
#else
enum { LANES = 4, ROWS = 6 };
#endif
enum { PANEL = 2 * LANES };  // the columns of one product

#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 8")

typedef float Vector __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int32_t Bits __attribute__((vector_size(4 * LANES), aligned(4), may_alias));

INLINE long smaller(long a, long b) { return a < b ? a : b; }
INLINE Vector repeated(float value) { return value - (Vector){0}; }
INLINE Vector choose(Bits mask, Vector yes, Vector no) { return (Vector)((mask & (Bits)yes) | (~mask & (Bits)no)); }

INLINE float sum_of(Vector vector) {
    typedef float Quad __attribute__((vector_size(16), aligned(4), may_alias));
    Quad sums = {0};
    UNROLLED for (int quad = 0; quad < LANES / 4; quad++) sums += ((Quad *)&vector)[quad];
    return (sums[0] + sums[1]) + (sums[2] + sums[3]);
}

INLINE float dot(const float *a, const float *b, long length) {
    Vector sums = {0};
    for (long at = 0; at < length; at += LANES) sums += *(Vector *)(a + at) * *(Vector *)(b + at);
    return sum_of(sums);
}

// exp(x) for x <= 0, as 2^n * exp(rest). Below -50 it is 0, since subnormal numbers are slow.
INLINE Vector exponential(Vector x) {
    const float rounder = 12582912.0f;  // adding it leaves the nearest integer in the low bits
    Vector shifted = x * 1.44269504f + rounder;
    Vector n = shifted - rounder;
    Vector rest = x - n * 0.693359375f + n * 2.12194440e-4f;  // ln 2, in two parts
    Vector series = repeated(1.0f / 5040);
    const float taylor[] = {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f};
    UNROLLED for (int term = 0; term < 7; term++) series = series * rest + taylor[term];
    Vector power = (Vector)((((Bits)shifted + 127) & 255) << 23);
    return choose(x < -50.0f, repeated(0), series * power);
}

typedef struct {
    const float *data;
    long row_step;
    const int32_t *index;  // the rows that it is made of. NULL: all, in order
} Matrix;

INLINE float *row_of(Matrix matrix, long row) {
    return (float *)matrix.data + (matrix.index ? matrix.index[row] : row) * matrix.row_step;
}

// out[rows, PANEL] = left[rows, depth] * right[depth, PANEL]. The flags must be constants, so that they compile away.
typedef struct {
    Matrix out, left, right;
    long rows, depth;
    bool adds;         // to what `out` holds
    bool transposes;   // `left` is given as [depth, rows]
    bool is_half;      // only the first LANES columns count
    bool is_bfloat16;  // each 32 bits of `right` hold a column, and above it the one LANES further on
    bool prefetches;   // the memory that follows `right`, evenly over the time that the product takes
} Product;

INLINE void multiply_rows(Product p, long first, const int height) {
    const float *left[ROWS];
    Vector low_sums[ROWS], high_sums[ROWS];
    UNROLLED for (int r = 0; r < height; r++) {
        long row = smaller(first + r, p.rows - 1);  // rows past the end repeat the last, and are not stored
        left[r] = p.transposes ? p.left.data + row : row_of(p.left, row);
        low_sums[r] = high_sums[r] = repeated(0);
    }
    long left_step = p.transposes ? p.left.row_step : 1;
    long ahead_step = p.right.row_step * sizeof(float) / ((p.rows + ROWS - 1) / ROWS);
    const char *ahead = (char *)(p.right.data + p.depth * p.right.row_step) + first / ROWS * p.depth * ahead_step;

    for (long k = 0; k < p.depth; k++) {
        const Vector *right = (Vector *)row_of(p.right, k);
        Vector low = p.is_bfloat16 ? (Vector)((Bits)right[0] << 16) : right[0];
        Vector high = p.is_bfloat16 ? (Vector)((Bits)right[0] & ~0xffff) : right[!p.is_half];
        if (p.prefetches) {
            __builtin_prefetch(ahead, 0, 2);
            if (!p.is_bfloat16) __builtin_prefetch(ahead + ahead_step / 2, 0, 2);
            ahead += ahead_step;
        }
        UNROLLED for (int r = 0; r < height; r++) {
            low_sums[r] += left[r][k * left_step] * low;
            high_sums[r] += left[r][k * left_step] * high;
        }
    }

    UNROLLED for (int r = 0; r < height; r++) {
        if (first + r >= p.rows) break;
        Vector *out = (Vector *)row_of(p.out, first + r);
        out[0] = low_sums[r] + (p.adds ? out[0] : repeated(0));
        if (!p.is_half) out[1] = high_sums[r] + (p.adds ? out[1] : repeated(0));
    }
}

INLINE void multiply(Product p) {
    for (long first = 0; first < p.rows; first += ROWS) {
        long left_over = p.rows - first;
        if (left_over == 1) multiply_rows(p, first, 1);
        else if (left_over <= ROWS / 2) multiply_rows(p, first, ROWS / 2);
        else multiply_rows(p, first, ROWS);
    }
}
