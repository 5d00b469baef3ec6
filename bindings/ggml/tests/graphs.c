// Random graphs through ggml's scheduler and allocator, against its CPU.
//
// test-backend-ops gives each tensor its own memory, and mostly runs one node at a time. Here results
// share memory, are read in other shapes, change in place, and cross to the CPU and back.
//
//     graphs DEVICE GRAPHS BOUND

#include "support.h"

enum { HEAD = 32, HEADS = 2, WIDTH = HEAD * HEADS, CELLS = 96, STEPS = 16 };

struct graph {
    struct ggml_context *context;
    struct ggml_cgraph *nodes;
    int tokens;
    tensor *weights, *gain, *cache;
    tensor *positions, *rows, *cells, *mask_input, *mask;
    // Each is WIDTH by tokens.
    tensor *values[STEPS + 1];
    int count;
};

static tensor *any(struct graph *g) {
    // Mostly the latest, so that chains form.
    return g->values[below(3) ? g->count - 1 : (int)below(g->count)];
}

static tensor *heads(struct graph *g, tensor *x) { return ggml_reshape_3d(g->context, x, HEAD, HEADS, g->tokens); }

static tensor *attend(struct graph *g, tensor *x) {
    struct ggml_context *c = g->context;
    ggml_build_forward_expand(g->nodes, ggml_set_rows(c, g->cache, ggml_rms_norm(c, any(g), 1e-3f), g->cells));
    tensor *cached = ggml_permute(c, ggml_reshape_3d(c, g->cache, HEAD, HEADS, CELLS), 0, 2, 1, 3);
    tensor *queries = ggml_permute(c, heads(g, x), 0, 2, 1, 3);
    tensor *result = ggml_flash_attn_ext(c, queries, cached, cached, g->mask, 0.1f, 0, 0);
    ggml_flash_attn_ext_set_prec(result, GGML_PREC_F32);
    return result;
}

// As llama.cpp moves its context.
static void shift_cache(struct graph *g) {
    tensor *cache = g->cache, *first = ggml_view_3d(g->context, cache, HEAD, HEADS, g->tokens, cache->nb[1] / HEADS, cache->nb[1], 0);
    ggml_build_forward_expand(g->nodes, ggml_rope_inplace(g->context, first, g->positions, HEAD, 0));
}

static tensor *step(struct graph *g) {
    struct ggml_context *c = g->context;
    tensor *x = any(g), *y = any(g);
    switch (below(20)) {
    case 0: return ggml_add(c, x, y);
    case 1: return ggml_mul(c, x, g->gain);
    case 2: return ggml_scale_bias(c, x, 0.5f, below(2));
    case 3: return ggml_mul(c, ggml_rms_norm(c, x, 1e-3f), g->gain);
    case 4: return ggml_add(c, ggml_mul(c, ggml_norm(c, x, 1e-3f), g->gain), y);
    case 5: return ggml_rms_norm(c, heads(g, x), 1e-3f);
    case 6: return ggml_rope(c, heads(g, x), g->positions, HEAD >> below(2), below(2) ? GGML_ROPE_TYPE_NEOX : 0);
    case 7: return ggml_scale(c, ggml_mul_mat(c, g->weights, x), 0.2f);
    case 8: return ggml_rms_norm(c, ggml_add(c, ggml_mul_mat(c, g->weights, x), below(2) ? g->gain : y), 1e-3f);
    case 9: return ggml_swiglu_split(c, ggml_rms_norm(c, x, 1e-3f), y);
    case 10: return ggml_cont(c, ggml_transpose(c, x));
    case 11: return ggml_add(c, x, ggml_view_1d(c, y, WIDTH, below(g->tokens) * y->nb[1]));
    case 12: return ggml_get_rows(c, x, g->rows);
    case 13: return ggml_add_inplace(c, ggml_mul_mat(c, g->weights, ggml_scale(c, x, 0.2f)), y);
    case 14: return ggml_cast(c, ggml_cast(c, x, GGML_TYPE_F16), GGML_TYPE_F32);
    case 15: return attend(g, x);
    case 16: return shift_cache(g), attend(g, x);
    case 17: return ggml_clamp(c, ggml_mul_mat(c, g->weights, x), -1, 2);
    // The plug-in declines tanh, so the graph splits.
    case 18: return ggml_add_inplace(c, ggml_tanh(c, x), y);
    default: return ggml_tanh(c, x);
    }
}

static tensor *input(tensor *fresh) {
    ggml_set_input(fresh);
    return fresh;
}

// Indices in one run, in a few, or in many. The mask is causal, or has holes too.
static void set_inputs(struct graph *g) {
    int tokens = g->tokens, first = below(CELLS - 2 * tokens), run = (int[]){tokens, 5, 1}[below(3)];
    int32_t positions[CELLS], rows[CELLS];
    int64_t cells[CELLS];
    float *mask = malloc(tokens * CELLS * sizeof(float));
    bool has_holes = below(2);
    for (int token = 0; token < tokens; token++) {
        positions[token] = first + token;
        rows[token] = (token + token / run * 2) % tokens;
        cells[token] = first + token + token / run;
        for (int key = 0; key < CELLS; key++) {
            bool is_hidden = key > first + token || (has_holes && key % 7 == 3);
            mask[token * CELLS + key] = is_hidden ? -INFINITY : 0;
        }
    }
    tensor *targets[] = {g->positions, g->rows, g->cells};
    const void *sources[] = {positions, rows, cells};
    for (int at = 0; at < 3; at++) {
        if (targets[at]->buffer) ggml_backend_tensor_set(targets[at], sources[at], 0, ggml_nbytes(targets[at]));
    }
    if (g->mask_input->buffer) set_floats(g->mask_input, mask);
    free(mask);
    set_random(g->values[0]);
}

// What a graph gives: its outputs, any source that a callback reads, and the cache.
struct results {
    float *values[2 * STEPS + 1];
    int64_t sizes[2 * STEPS + 1];
    int count;
};

static void record(struct results *results, const tensor *source) {
    results->values[results->count] = get_floats(source);
    results->sizes[results->count++] = ggml_nelements(source);
}

// As llama-imatrix does, it stops at each product and reads its input.
static bool watch(tensor *node, bool is_asked, void *results) {
    if (!is_asked) record(results, node->src[1]);
    return node->op == GGML_OP_MUL_MAT;
}

// Runs the graph of `seed` twice, on other inputs, and gives the second run's results.
static struct results run(ggml_backend_t *backends, int backend_count, int seed) {
    struct results results = {0};
    random_state = seed;
    struct ggml_context *tiled = new_context(), *plain = new_context(), *c = new_context();
    struct graph g = {.context = c, .nodes = ggml_new_graph(c), .tokens = (int[]){1, 2, 20, 33}[below(4)]};
    g.weights = ggml_new_tensor_2d(tiled, GGML_TYPE_F32, WIDTH, WIDTH);
    g.gain = ggml_new_tensor_1d(plain, GGML_TYPE_F32, WIDTH);
    g.cache = ggml_new_tensor_2d(plain, GGML_TYPE_F16, WIDTH, CELLS);
    ggml_backend_buffer_t weights = ggml_backend_alloc_ctx_tensors_from_buft(tiled, type_for_weights(backends[0]));
    ggml_backend_buffer_t state = ggml_backend_alloc_ctx_tensors(plain, backends[0]);
    ggml_backend_buffer_set_usage(weights, GGML_BACKEND_BUFFER_USAGE_WEIGHTS);
    set_random(g.weights), set_random(g.gain), set_random(g.cache);

    g.positions = input(ggml_new_tensor_1d(c, GGML_TYPE_I32, g.tokens));
    g.rows = input(ggml_new_tensor_1d(c, GGML_TYPE_I32, g.tokens));
    g.cells = input(ggml_new_tensor_1d(c, GGML_TYPE_I64, g.tokens));
    // Versions of llama.cpp make the mask in either way.
    g.mask = g.mask_input = input(ggml_new_tensor_2d(c, below(2) ? GGML_TYPE_F16 : GGML_TYPE_F32, CELLS, g.tokens));
    if (g.mask->type == GGML_TYPE_F32) g.mask = ggml_cast(c, g.mask, GGML_TYPE_F16);
    g.values[g.count++] = input(ggml_new_tensor_2d(c, GGML_TYPE_F32, WIDTH, g.tokens));
    tensor *outputs[STEPS];
    int output_count = 0;
    while (g.count <= STEPS) {
        tensor *result = step(&g);
        ggml_build_forward_expand(g.nodes, result);
        if (g.count == STEPS || below(8) == 0) {
            outputs[output_count++] = result;
            ggml_set_output(result), ggml_set_output(result->view_src ? result->view_src : result);
        }
        bool is_rows = result->ne[0] == WIDTH && result->ne[1] == g.tokens;
        g.values[g.count++] = is_rows ? result : ggml_reshape_2d(c, result, WIDTH, g.tokens);
    }

    ggml_backend_sched_t scheduler = ggml_backend_sched_new(backends, NULL, backend_count, GGML_DEFAULT_GRAPH_SIZE, false, false);
    EXPECT(ggml_backend_sched_alloc_graph(scheduler, g.nodes));
    for (int turn = 0; turn < 2; turn++) {
        set_inputs(&g);
        if (turn == 1 && seed % 4 == 0) ggml_backend_sched_set_eval_callback(scheduler, watch, &results);
        EXPECT(ggml_backend_sched_graph_compute(scheduler, g.nodes) == GGML_STATUS_SUCCESS);
    }
    for (int at = 0; at < output_count; at++) record(&results, outputs[at]);
    record(&results, g.cache);
    ggml_backend_sched_free(scheduler);
    ggml_backend_buffer_free(weights), ggml_backend_buffer_free(state);
    ggml_free(tiled), ggml_free(plain), ggml_free(c);
    return results;
}

int main(int argc, char **argv) {
    EXPECT(argc == 4);
    ggml_backend_t backends[] = {open_backend(argv[1]), ggml_backend_init_by_type(GGML_BACKEND_DEVICE_TYPE_CPU, NULL)};
    double worst = 0;
    for (int seed = 0; seed < atoi(argv[2]); seed++) {
        struct results found = run(backends, 2, seed), expected = run(backends + 1, 1, seed);
        EXPECT(found.count == expected.count);
        for (int at = 0; at < found.count; at++) {
            double error = error_of(found.values[at], expected.values[at], found.sizes[at]);
            if (!(error <= atof(argv[3]))) {
                fprintf(stderr, "result %d of the graph of seed %d is off by %g\n", at, seed, error);
                return 1;
            }
            worst = fmax(worst, error);
            free(found.values[at]), free(expected.values[at]);
        }
    }
    printf("%g\n", worst);
    ggml_backend_free(backends[0]), ggml_backend_free(backends[1]);
}
