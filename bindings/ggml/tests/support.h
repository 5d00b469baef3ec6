// What the C tests share. Each takes the plug-in from GGML_BACKEND_PATH.
#pragma once

#include <ggml-alloc.h>
#include <ggml-backend.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define EXPECT(holds)                                                    \
    do {                                                                 \
        if (!(holds)) {                                                  \
            fprintf(stderr, "%s:%d: not %s\n", __FILE__, __LINE__, #holds); \
            exit(1);                                                     \
        }                                                                \
    } while (0)

typedef struct ggml_tensor tensor;

static uint64_t random_state;

static inline unsigned below(unsigned limit) {
    random_state = random_state * 6364136223846793005u + 1442695040888963407u;
    return (unsigned)(random_state >> 33) % limit;
}

static inline ggml_backend_t open_backend(const char *name) {
    ggml_backend_load_all();
    ggml_backend_t backend = ggml_backend_init_by_name(name, NULL);
    EXPECT(backend);
    return backend;
}

// The device's type for weights, or else its usual one.
static inline ggml_backend_buffer_type_t type_for_weights(ggml_backend_t backend) {
    ggml_backend_dev_t device = ggml_backend_get_device(backend);
    if (ggml_backend_dev_type(device) == GGML_BACKEND_DEVICE_TYPE_CPU) return ggml_backend_dev_buffer_type(device);
    void *extra = ggml_backend_reg_get_proc_address(ggml_backend_dev_backend_reg(device), "ggml_backend_dev_get_extra_bufts");
    return ((ggml_backend_dev_get_extra_bufts_t)extra)(device)[0];
}

static inline struct ggml_context *new_context(void) {
    return ggml_init((struct ggml_init_params){.mem_size = 4 << 20, .no_alloc = true});
}

// Values within 1 that INT8 holds exactly, since each row's largest is 127 steps.
static inline float *random_rows(int64_t width, int64_t count) {
    float *values = malloc(count * sizeof(float));
    for (int64_t at = 0; at < count; at++) values[at] = (at % width ? (int)below(255) - 127 : 127) / 128.0f;
    return values;
}

static inline void set_floats(tensor *target, const float *values) {
    void *bytes = malloc(ggml_nbytes(target));
    ggml_quantize_chunk(target->type, values, bytes, 0, ggml_nrows(target), target->ne[0], NULL);
    ggml_backend_tensor_set(target, bytes, 0, ggml_nbytes(target));
    free(bytes);
}

static inline void set_random(tensor *target) {
    float *values = random_rows(target->ne[0], ggml_nelements(target));
    set_floats(target, values);
    free(values);
}

// Of a contiguous tensor.
static inline float *get_floats(const tensor *source) {
    void *bytes = malloc(ggml_nbytes(source));
    ggml_backend_tensor_get(source, bytes, 0, ggml_nbytes(source));
    if (source->type == GGML_TYPE_F32) return bytes;
    float *values = malloc(ggml_nelements(source) * sizeof(float));
    ggml_get_type_traits(source->type)->to_float(bytes, values, ggml_nelements(source));
    free(bytes);
    return values;
}

// Relative L2. It is NaN if a value is.
static inline double error_of(const float *found, const float *expected, int64_t count) {
    double error = 0, size = 1e-30;
    for (int64_t at = 0; at < count; at++) {
        error += pow(found[at] - expected[at], 2);
        size += pow(expected[at], 2);
    }
    return sqrt(error / size);
}
