// Draw a token from each row of logits, as sampler.py does.
#pragma once
#include <math.h>

#include "vectors.h"

static Vector weights_at(const float *logits, long at, float largest, float temperature) {
    return exponential((*(Vector *)(logits + at) - largest) / temperature);
}

static float largest_of(const float *logits, long size) {
    Vector top = *(Vector *)logits;
    for (long at = LANES; at < size; at += LANES) {
        Vector next = *(Vector *)(logits + at);
        top = choose(next > top, next, top);
    }
    float largest = top[0];
    for (int lane = 1; lane < LANES; lane++) largest = fmaxf(largest, top[lane]);
    return largest;
}

// Invert the cumulative distribution: find the vector that `uniform` falls in, and then the lane.
static long draw_one(const float *logits, long size, float temperature, double uniform, float *logprob) {
    float largest = largest_of(logits, size);
    double before[size / LANES + 1];
    before[0] = 0;
    for (long at = 0; at < size; at += LANES)
        before[at / LANES + 1] = before[at / LANES] + sum_of(weights_at(logits, at, largest, temperature));

    double total = before[size / LANES];
    double target = fmin(uniform, 1 - 1e-15) * total;
    long at = 0;
    while (at + LANES < size && before[at / LANES + 1] <= target) at += LANES;
    Vector weights = weights_at(logits, at, largest, temperature);
    double reached = before[at / LANES];
    long token = at;
    for (int lane = 0; lane < LANES && reached <= target; lane++) {
        if (weights[lane] > 0) token = at + lane;  // so that rounding never picks a token that is ruled out
        reached += weights[lane];
    }
    *logprob = (logits[token] - largest) / temperature - log(total);
    return token;
}

void draw(const float *logits, long rows, long size, const float *temperatures, const double *uniforms, long *tokens,
          float *logprobs, int threads) {
#pragma omp parallel for num_threads(threads) if (rows > 1)
    for (long row = 0; row < rows; row++)
        tokens[row] = draw_one(logits + row * size, size, temperatures[row], uniforms[row], &logprobs[row]);
}
