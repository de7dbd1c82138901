// A whole forward pass of a Llama-shaped decoder, in one call. decoder.py mirrors these structures.
#include "attention.h"
#include "sampler.h"
#include "vectors.h"

const int panel_columns = PANEL;

typedef struct {
    const float *panels;  // [outputs / PANEL, inputs, PANEL], in float32 or in pairs of bfloat16
    const float *bias;
    long inputs, outputs;
    bool is_bfloat16;
} Linear;

typedef struct {
    Linear query, key, value, output, gate, up, down;
    const float *attention_norm, *mlp_norm;
    const float *query_norm, *key_norm;  // Qwen3 has them
    float *keys_values;
} Layer;

typedef struct {
    const Layer *layers;
    long layer_count;
    const float *final_norm;
    Linear head;
    float epsilon;
} Decoder;

typedef struct {
    long tokens;
    float *hidden;  // the embeddings, at first
    const int64_t *positions;
    const int64_t *slots;    // where each token's keys and values go
    const float *cos, *sin;  // of the rotary embedding, by position
    Attention attention;
    float *normed, *keys, *values, *gated, *up;  // room for one layer's work
    long kept_count;
    const int64_t *kept;  // the tokens that get logits
    float *logits;
} Pass;

static void project_panel(float *out, const Linear *linear, const float *in, long rows, long column, bool adds) {
    long step = linear->is_bfloat16 ? LANES : PANEL;
    Product product = {
        .out = {out + column, linear->outputs},
        .left = {in, linear->inputs},
        .right = {linear->panels + column / PANEL * linear->inputs * step, step},
        .rows = rows,
        .depth = linear->inputs,
        .adds = adds,
        .prefetches = true,
    };
    if (linear->is_bfloat16) {
        product.is_bfloat16 = true;
        multiply(product);
    } else {
        multiply(product);
    }
    if (!linear->bias) return;
    for (long row = 0; row < rows; row++)
        for (long at = 0; at < PANEL; at++) row_of(product.out, row)[at] += linear->bias[column + at];
}

// The threads share the columns, and do not wait for each other.
static void project(float *out, const Linear *linear, const float *in, long rows, bool adds) {
#pragma omp for schedule(static) nowait
    for (long column = 0; column < linear->outputs; column += PANEL) project_panel(out, linear, in, rows, column, adds);
}

static void rms_norm(float *out, const float *in, const float *weight, long width, float epsilon) {
    float scale = 1 / sqrtf(dot(in, in, width) / width + epsilon);
    for (long at = 0; at < width; at += LANES)
        *(Vector *)(out + at) = *(Vector *)(in + at) * scale * *(Vector *)(weight + at);
}

static void norm_hidden(const Pass *pass, const float *weight, long width, float epsilon) {
#pragma omp barrier
#pragma omp for
    for (long token = 0; token < pass->tokens; token++)
        rms_norm(pass->normed + token * width, pass->hidden + token * width, weight, width, epsilon);
}

static void norm_and_rotate(float *head, const float *norm, const Pass *pass, long token, float epsilon) {
    long width = pass->attention.width;
    if (norm) rms_norm(head, head, norm, width, epsilon);
    for (long at = 0; at < width / 2; at += LANES) {
        Vector cos = *(Vector *)(pass->cos + pass->positions[token] * width + at);
        Vector sin = *(Vector *)(pass->sin + pass->positions[token] * width + at);
        Vector *first = (Vector *)(head + at);
        Vector *second = (Vector *)(head + width / 2 + at);
        Vector rotated = *first * cos - *second * sin;
        *second = *second * cos + *first * sin;
        *first = rotated;
    }
}

static void self_attention(const Layer *layer, const Pass *pass, float epsilon) {
    Attention a = pass->attention;
    a.keys_values = layer->keys_values;
    norm_hidden(pass, layer->attention_norm, layer->query.inputs, epsilon);
    project(a.queries, &layer->query, pass->normed, pass->tokens, false);
    project(pass->keys, &layer->key, pass->normed, pass->tokens, false);
    project(pass->values, &layer->value, pass->normed, pass->tokens, false);
#pragma omp barrier
#pragma omp for collapse(2)
    for (long token = 0; token < pass->tokens; token++) {
        for (long head = 0; head < a.key_heads; head++) {
            long at = (token * a.key_heads + head) * a.width;
            for (long member = 0; member < a.group; member++)
                norm_and_rotate(a.queries + at * a.group + member * a.width, layer->query_norm, pass, token, epsilon);
            norm_and_rotate(pass->keys + at, layer->key_norm, pass, token, epsilon);
            float *cached_key = a.keys_values + (head * a.slots + pass->slots[token]) * a.width;
            memcpy(cached_key, pass->keys + at, a.width * sizeof(float));
            memcpy(cached_key + a.key_heads * a.slots * a.width, pass->values + at, a.width * sizeof(float));
        }
    }
    attend_together(&a);
    project(pass->hidden, &layer->output, a.output, pass->tokens, true);
}

INLINE Vector silu(Vector x) {
    Bits is_negative = x < 0;
    Vector small = exponential(choose(is_negative, x, -x));
    return x * choose(is_negative, small, repeated(1)) / (1 + small);
}

static void mlp(const Layer *layer, const Pass *pass, float epsilon) {
    long width = layer->gate.outputs;
    norm_hidden(pass, layer->mlp_norm, layer->gate.inputs, epsilon);
#pragma omp for schedule(static)
    for (long column = 0; column < width; column += PANEL) {
        project_panel(pass->gated, &layer->gate, pass->normed, pass->tokens, column, false);
        project_panel(pass->up, &layer->up, pass->normed, pass->tokens, column, false);
        for (long token = 0; token < pass->tokens; token++) {
            Vector *gated = (Vector *)(pass->gated + token * width + column);
            Vector *up = (Vector *)(pass->up + token * width + column);
            gated[0] = silu(gated[0]) * up[0];
            gated[1] = silu(gated[1]) * up[1];
        }
    }
    project(pass->hidden, &layer->down, pass->gated, pass->tokens, true);
}

void forward(const Decoder *decoder, const Pass *pass, int threads) {
    long width = decoder->head.inputs;
#pragma omp parallel num_threads(threads)
    {
        for (long at = 0; at < decoder->layer_count; at++) {
            self_attention(&decoder->layers[at], pass, decoder->epsilon);
            mlp(&decoder->layers[at], pass, decoder->epsilon);
        }
#pragma omp barrier
#pragma omp for
        for (long row = 0; row < pass->kept_count; row++) {
            const float *hidden = pass->hidden + pass->kept[row] * width;
            rms_norm(pass->normed + row * width, hidden, decoder->final_norm, width, decoder->epsilon);
        }
        project(pass->logits, &decoder->head, pass->normed, pass->kept_count, false);
    }
}
