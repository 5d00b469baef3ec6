// Weights in tiles, and bad input.
//
//     buffers DEVICE

#include <dirent.h>
#include <sys/stat.h>
#include <unistd.h>

#include "support.h"

enum { INPUTS = 256, OUTPUTS = 70, TOKENS = 3 };

static ggml_backend_t backend;
static char last_error[512];

static void keep_errors(enum ggml_log_level level, const char *text, void *unused) {
    (void)unused;
    if (level == GGML_LOG_LEVEL_ERROR) snprintf(last_error, sizeof last_error, "%s", text);
}

static tensor *new_weights(enum ggml_type type, int inputs, int outputs) {
    struct ggml_context *context = new_context();
    tensor *weights = ggml_set_name(ggml_new_tensor_2d(context, type, inputs, outputs), "weights");
    EXPECT(ggml_backend_alloc_ctx_tensors_from_buft(context, type_for_weights(backend)));
    return weights;
}

static enum ggml_status compute(struct ggml_context *context, tensor *result) {
    struct ggml_cgraph *graph = ggml_new_graph(context);
    ggml_build_forward_expand(graph, result);
    return ggml_backend_graph_compute(backend, graph);
}

// The product with `input`, or null if it fails.
static float *multiply(tensor *weights, const float *input) {
    struct ggml_context *context = new_context();
    tensor *rows = ggml_new_tensor_2d(context, GGML_TYPE_F32, INPUTS, TOKENS);
    tensor *product = ggml_set_name(ggml_mul_mat(context, weights, rows), "product");
    EXPECT(ggml_backend_supports_op(backend, product));
    EXPECT(ggml_backend_alloc_ctx_tensors(context, backend));
    set_floats(rows, input);
    return compute(context, product) == GGML_STATUS_SUCCESS ? get_floats(product) : NULL;
}

static void weights_are_tiled_and_read_back(enum ggml_type type) {
    float *stored = random_rows(INPUTS, INPUTS * OUTPUTS), *input = random_rows(INPUTS, INPUTS * TOKENS);
    tensor *weights = new_weights(type, INPUTS, OUTPUTS);
    char *bytes = malloc(ggml_nbytes(weights));
    ggml_quantize_chunk(type, stored, bytes, 0, OUTPUTS, INPUTS, NULL);
    if (type != GGML_TYPE_F32) ggml_get_type_traits(type)->to_float(bytes, stored, INPUTS * OUTPUTS);
    // In two parts, which meet inside a tile.
    size_t cut = 45 * weights->nb[1];
    ggml_backend_tensor_set(weights, bytes + cut, cut, ggml_nbytes(weights) - cut);
    ggml_backend_tensor_set(weights, bytes, 0, cut);

    float expected[OUTPUTS * TOKENS] = {0}, *found = multiply(weights, input);
    for (int at = 0; at < OUTPUTS * TOKENS; at++) {
        for (int k = 0; k < INPUTS; k++) expected[at] += stored[at % OUTPUTS * INPUTS + k] * input[at / OUTPUTS * INPUTS + k];
    }
    EXPECT(found && error_of(found, expected, OUTPUTS * TOKENS) < 0.01);
    // A quantised type rounds them once more.
    EXPECT(error_of(get_floats(weights), stored, INPUTS * OUTPUTS) < (ggml_is_quantized(type) ? 0.15 : 0.005));
}

// The size of the process's shared buffers.
static long shared_bytes(void) {
    long bytes = 0;
    DIR *descriptors = opendir("/proc/self/fd");
    for (struct dirent *entry; (entry = readdir(descriptors));) {
        char target[64] = "";
        struct stat file;
        bool is_link = readlinkat(dirfd(descriptors), entry->d_name, target, sizeof target - 1) > 0;
        if (is_link && strstr(target, "memfd:") && fstat(atoi(entry->d_name), &file) == 0) bytes += file.st_size;
    }
    closedir(descriptors);
    return bytes;
}

static void a_weight_takes_one_byte(enum ggml_type type) {
    long before = shared_bytes();
    set_random(new_weights(type, 2048, 2048));
    long taken = shared_bytes() - before;
    EXPECT(taken >= 2048 * 2048 && taken < 1.02 * 2048 * 2048);
}

static void only_products_read_tiles(void) {
    struct ggml_context *context = new_context();
    tensor *weights = new_weights(GGML_TYPE_F32, INPUTS, OUTPUTS);
    EXPECT(!ggml_backend_supports_op(backend, ggml_scale(context, weights, 2)));
    EXPECT(!ggml_backend_supports_op(backend, ggml_mul_mat(context, weights, weights)));
}

static void bad_weights_fail_the_graph(void) {
    float *values = random_rows(INPUTS, INPUTS * OUTPUTS);
    tensor *in_part = new_weights(GGML_TYPE_F32, INPUTS, OUTPUTS), *with_nan = new_weights(GGML_TYPE_F16, INPUTS, OUTPUTS);
    ggml_backend_tensor_set(in_part, values, 0, 100);
    EXPECT(!multiply(in_part, values) && strstr(last_error, "weights: weights must be set in whole rows"));
    values[INPUTS * OUTPUTS - 1] = NAN;
    set_floats(with_nan, values);
    EXPECT(!multiply(with_nan, values) && strstr(last_error, "weights: ") && strstr(last_error, "finite"));
}

static void an_overflow_names_its_node(void) {
    float *values = random_rows(INPUTS, INPUTS * TOKENS);
    tensor *weights = new_weights(GGML_TYPE_F16, INPUTS, OUTPUTS);
    set_random(weights);
    values[5] = 1e6;
    EXPECT(!multiply(weights, values) && strstr(last_error, "product: ") && strstr(last_error, "overflow"));
    values[5] = 1;
    EXPECT(multiply(weights, values));
}

static void an_index_outside_the_cache_is_refused(void) {
    struct ggml_context *context = new_context();
    tensor *cache = ggml_new_tensor_2d(context, GGML_TYPE_F16, 32, 4), *row = ggml_new_tensor_1d(context, GGML_TYPE_F32, 32);
    tensor *index = ggml_new_tensor_1d(context, GGML_TYPE_I64, 1), *written = ggml_set_rows(context, cache, row, index);
    EXPECT(ggml_backend_alloc_ctx_tensors(context, backend));
    ggml_backend_tensor_set(index, &(int64_t){4}, 0, sizeof(int64_t));
    EXPECT(compute(context, written) == GGML_STATUS_FAILED && strstr(last_error, "the index 4 is outside the 4 rows"));
}

int main(int argc, char **argv) {
    EXPECT(argc == 2);
    backend = open_backend(argv[1]);
    ggml_log_set(keep_errors, NULL);
    // Before any other buffer can be freed.
    a_weight_takes_one_byte(GGML_TYPE_F16);
    a_weight_takes_one_byte(GGML_TYPE_Q4_0);
    enum ggml_type types[] = {
        GGML_TYPE_F32,  GGML_TYPE_F16,  GGML_TYPE_BF16, GGML_TYPE_Q8_0, GGML_TYPE_Q5_0,   GGML_TYPE_Q5_1,
        GGML_TYPE_Q4_0, GGML_TYPE_Q4_1, GGML_TYPE_Q2_K, GGML_TYPE_Q3_K, GGML_TYPE_Q4_K,   GGML_TYPE_Q5_K,
        GGML_TYPE_Q6_K, GGML_TYPE_MXFP4, GGML_TYPE_IQ4_NL, GGML_TYPE_IQ4_XS,
    };
    for (size_t at = 0; at < sizeof types / sizeof *types; at++) weights_are_tiled_and_read_back(types[at]);
    only_products_read_tiles();
    bad_weights_fail_the_graph();
    an_overflow_names_its_node();
    an_index_outside_the_cache_is_refused();
    ggml_backend_free(backend);
}
