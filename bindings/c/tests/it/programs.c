// Programs on a device. Usage: programs DEVICE PART..., with the parts that `main` lists.

#define _GNU_SOURCE
#include <math.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "expect.h"

#define COUNT(array) (sizeof(array) / sizeof((array)[0]))
#define OK(call) GIVES(HVD_OK, call)
#define SAYS(code, words, call) CHECK((call) == (code) && strstr(message.text, words))

static const char *name;
static hvd_device *device;

static int is(const char *other) { return strcmp(name, other) == 0; }

static hvd_device_buffer *allocate(size_t bytes) {
    hvd_device_buffer *buffer;
    OK(hvd_device_allocate(device, bytes, &buffer, &message));
    return buffer;
}

static void *map(hvd_device_buffer *buffer, uint32_t access) {
    void *data;
    OK(hvd_device_buffer_map(buffer, access, &data, &message));
    return data;
}

// A buffer that is a memfd of the test's own, which stays mapped at `*own`.
static hvd_device_buffer *import_memfd(size_t bytes, float **own) {
    hvd_device_buffer *buffer;
    int fd = memfd_create("tensor", 0);
    CHECK(ftruncate(fd, (off_t)bytes) == 0);
    *own = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    GIVES(HVD_INVALID, hvd_device_import_fd(device, fd, bytes + 1, &buffer, &message));
    OK(hvd_device_import_fd(device, fd, bytes, &buffer, &message));
    CHECK(lseek(fd, 0, SEEK_CUR) == 0 && close(fd) == 0);
    return buffer;
}

// A decoder's attention layer, with grouped heads.

enum { TOKENS = 8, HEADS = 2, CHANNELS = 40, WIDTH = HEADS * CHANNELS };
// One array holds the three projections' weights, so these are its first rows.
enum { QUERY = 0, KEY = WIDTH, VALUE = KEY + CHANNELS, PROJECTED = VALUE + CHANNELS };

static float layer[PROJECTED][WIDTH], hidden[TOKENS][WIDTH];

static void expect_update(double update[TOKENS][WIDTH]) {
    static double projected[TOKENS][PROJECTED];
    for (int token = 0; token < TOKENS; token++) {
        double squares = 0;
        for (int in = 0; in < WIDTH; in++) squares += hidden[token][in] * hidden[token][in];
        for (int out = 0; out < PROJECTED; out++)
            for (int in = 0; in < WIDTH; in++)
                projected[token][out] += hidden[token][in] / sqrt(squares / WIDTH) * layer[out][in];
        for (int first = 0; first < WIDTH; first += CHANNELS) {
            double total = 0, *sums = &update[token][first];
            for (int key = 0; key <= token; key++) {
                double score = 0;
                for (int at = 0; at < CHANNELS; at++)
                    score += projected[token][QUERY + first + at] * projected[key][KEY + at];
                double weight = exp(score / sqrt(CHANNELS));
                total += weight;
                for (int at = 0; at < CHANNELS; at++) sums[at] += weight * projected[key][VALUE + at];
            }
            for (int at = 0; at < CHANNELS; at++) sums[at] /= total;
        }
    }
}

static void check_layer(void) {
    enum { WEIGHTS, CACHE, HIDDEN, SLOTS };
    enum { NEW, ALL };
    hvd_shape wide = {.tokens = TOKENS, .tokens_length = HVD_LENGTH(NEW), .heads = HEADS, .channels = CHANNELS};
    hvd_shape narrow = {.tokens = TOKENS, .tokens_length = HVD_LENGTH(NEW), .channels = CHANNELS};
    hvd_shape held = {.tokens = 50, .tokens_length = HVD_LENGTH(ALL), .channels = CHANNELS};
    hvd_tensor to_q = hvd_int8_matrix(WEIGHTS, 0, WIDTH, WIDTH);
    hvd_tensor to_k = hvd_int8_matrix(WEIGHTS, hvd_tensor_end(&to_q), WIDTH, CHANNELS);
    hvd_tensor to_v = hvd_int8_matrix(WEIGHTS, hvd_tensor_end(&to_k), WIDTH, CHANNELS);
    hvd_tensor keys = hvd_key_cache(CACHE, 0, hvd_device_cache_element(device), &held);
    hvd_tensor values = hvd_value_cache(&keys), x = hvd_dense(HIDDEN, 0, HVD_F32, &wide);
    hvd_tensor normalised = hvd_local(0, HVD_F16, &wide), q = hvd_local(1, HVD_F16, &wide);
    hvd_tensor k = hvd_local(2, HVD_F16, &narrow), v = hvd_local(3, HVD_F16, &narrow);
    hvd_tensor attended = hvd_local(6, HVD_F16, &wide);
    hvd_operation program[] = {
        HVD_OPERATION(HVD_OP_RMS_NORM, .operands = {x}, .parameter = 1e-9f, .output = normalised),
        HVD_OPERATION(HVD_OP_GEMM, .operands = {normalised, to_q}, .output = q),
        HVD_OPERATION(HVD_OP_GEMM, .operands = {normalised, to_k}, .output = k),
        HVD_OPERATION(HVD_OP_GEMM, .operands = {normalised, to_v}, .output = v),
        HVD_OPERATION(HVD_OP_APPEND, .operands = {k}, .output = keys),
        HVD_OPERATION(HVD_OP_APPEND, .operands = {v}, .output = values),
        HVD_OPERATION(HVD_OP_ATTENTION, .operands = {q, keys, values}, .flags = HVD_CAUSAL, .output = attended),
        HVD_OPERATION(HVD_OP_ADD, .operands = {x, attended}, .output = x),
    };
    hvd_device_buffer *buffers[SLOTS];
    size_t bytes[SLOTS];
    for (size_t slot = 0; slot < SLOTS; slot++) {
        OK(hvd_program_slot_bytes(program, COUNT(program), slot, &bytes[slot], &message));
        buffers[slot] = allocate(bytes[slot]);
    }
    CHECK(bytes[HIDDEN] == sizeof hidden && bytes[CACHE] == 2 * 64 * 64 * (is("cpu") ? 4 : 2));
    hvd_prepared *prepared;
    OK(hvd_device_prepare(device, program, COUNT(program), &prepared, &message));
    memset(program, 0, sizeof program);

    for (int in = 0; in < WIDTH; in++) {
        for (int token = 0; token < TOKENS; token++) hidden[token][in] = (float)(drand48() * 6 - 3);
        // The largest INT8 value in every row makes INT8 hold these weights exactly.
        for (int out = 0; out < PROJECTED; out++)
            layer[out][in] = (float)(in ? lrand48() % 255 - 127 : 127) / 512;
    }
    hvd_buffer weights = {map(buffers[WEIGHTS], HVD_MAP_WRITE), bytes[WEIGHTS]};
    OK(hvd_quantise_matrix(&to_q, layer[QUERY], WIDTH * WIDTH, &weights, &message));
    OK(hvd_quantise_matrix(&to_k, layer[KEY], CHANNELS * WIDTH, &weights, &message));
    OK(hvd_quantise_matrix(&to_v, layer[VALUE], CHANNELS * WIDTH, &weights, &message));
    hvd_device_buffer_unmap(buffers[WEIGHTS]);

    static double update[TOKENS][WIDTH];
    expect_update(update);
    // The second run finds the first one's five keys only in the cache.
    size_t runs[2][2] = {{[NEW] = 5, [ALL] = 5}, {[NEW] = 3, [ALL] = TOKENS}};
    for (int run = 0; run < 2; run++) {
        size_t count = runs[run][NEW], first = runs[run][ALL] - count;
        memcpy(map(buffers[HIDDEN], HVD_MAP_WRITE), hidden[first], count * sizeof hidden[0]);
        hvd_device_buffer_unmap(buffers[HIDDEN]);
        OK(hvd_device_run(prepared, buffers, SLOTS, runs[run], 2, &message));
        OK(hvd_device_release_hardware(device, &message));
        const float *found = map(buffers[HIDDEN], HVD_MAP_READ);
        double error = 0, size = 0;
        for (size_t token = first; token < first + count; token++)
            for (int at = 0; at < WIDTH; at++) {
                error += fabs(*found++ - hidden[token][at] - update[token][at]);
                size += fabs(update[token][at]);
            }
        hvd_device_buffer_unmap(buffers[HIDDEN]);
        printf("%s, run %d: relative L1 error %.5f\n", name, run, error / size);
        CHECK(error / size < (is("cpu") ? 1e-4 : is("gpu") ? 0.03 : 0.01));
    }
    hvd_prepared_close(prepared);
    for (int slot = 0; slot < SLOTS; slot++) hvd_device_buffer_close(buffers[slot]);
}

// The other parts use a short program: x = 2 * x in slot 0, and then x * x as FP16 in slot 1.

enum { ROWS = 4, COLUMNS = 32, VALUES = ROWS * COLUMNS, BYTES = VALUES * sizeof(float) };
// FP16's bits.
enum { THIRTY_SIX = 0x5080 };

static const size_t all_rows = ROWS;

static void write_doubling(hvd_operation program[2]) {
    hvd_shape shape = {.tokens = ROWS, .tokens_length = HVD_LENGTH(0), .channels = COLUMNS};
    hvd_tensor x = hvd_dense(0, 0, HVD_F32, &shape), squares = hvd_dense(1, 0, HVD_F16, &shape);
    program[0] = HVD_OPERATION(HVD_OP_ADD, .operands = {x, x}, .output = x);
    program[1] = HVD_OPERATION(HVD_OP_MULTIPLY, .operands = {x, x}, .output = squares);
}

static hvd_prepared *prepare_doubling(hvd_device *on) {
    hvd_operation program[2];
    hvd_prepared *prepared;
    write_doubling(program);
    OK(hvd_device_prepare(on, program, 2, &prepared, &message));
    return prepared;
}

static hvd_status run_doubling(hvd_prepared *prepared, hvd_device_buffer *x, hvd_device_buffer *squares) {
    return hvd_device_run(prepared, (hvd_device_buffer *[]){x, squares}, 2, &all_rows, 1, &message);
}

static void set_last(hvd_device_buffer *x, float value) {
    ((float *)map(x, HVD_MAP_WRITE))[VALUES - 1] = value;
    hvd_device_buffer_unmap(x);
}

static void check_memfd(void) {
    float *own;
    hvd_device_buffer *x = import_memfd(BYTES, &own), *squares = allocate(BYTES), *other;
    hvd_prepared *prepared = prepare_doubling(device);
    // The second run must see what the memory's owner has written since the first.
    for (int value = 1; value <= 3; value += 2) {
        own[VALUES - 1] = (float)value;
        OK(run_doubling(prepared, x, squares));
        CHECK(own[VALUES - 1] == 2 * value);
    }
    CHECK(((uint16_t *)map(squares, HVD_MAP_READ))[VALUES - 1] == THIRTY_SIX);
    CHECK(((float *)map(x, HVD_MAP_READ))[VALUES - 1] == 6);

    int ends[2];
    CHECK(pipe(ends) == 0);
    SAYS(HVD_INVALID, "neither", hvd_device_import_fd(device, ends[0], BYTES, &other, &message));
    close(ends[0]), close(ends[1]);
    GIVES(HVD_SYSTEM, hvd_device_import_fd(device, 1 << 30, BYTES, &other, &message));
    GIVES(HVD_INVALID, hvd_device_import_fd(device, -1, BYTES, &other, &message));
    hvd_device_buffer_close(x), hvd_device_buffer_close(squares), hvd_prepared_close(prepared);
    CHECK(own[VALUES - 1] == 6 && munmap(own, BYTES) == 0);
}

static void check_refusals(void) {
    // One run of groups, as the header shows it, cuts 150 tokens into three.
    hvd_shape tokens = {.tokens = 150, .channels = 8}, means = {.tokens = 3, .channels = 8};
    hvd_operation pool = HVD_OPERATION(HVD_OP_POOL, .operands = {hvd_dense(0, 0, HVD_F32, &tokens)},
                                       .groups = {{1, 64}}, .output = hvd_dense(1, 0, HVD_F32, &means));
    size_t bytes;
    OK(hvd_program_slot_bytes(&pool, 1, 1, &bytes, &message));
    pool.groups[0][1] = 32;
    SAYS(HVD_REFUSED, "a token for each group", hvd_program_slot_bytes(&pool, 1, 1, &bytes, &message));

    hvd_operation program[2];
    hvd_prepared *prepared;
#define PREPARING(change, words)                                                            \
    write_doubling(program);                                                                \
    change;                                                                                 \
    SAYS(HVD_REFUSED, words, hvd_device_prepare(device, program, 2, &prepared, &message));  \
    CHECK(prepared == NULL)
    PREPARING(program[1].kind = 99, "operation 1: the kind is unknown");
    PREPARING(program[0].size = 0, "operation 0: the record");
    PREPARING(program[1].output.index = 0, "operation 1 (multiply): the output overlaps the first input");
    PREPARING(program[1].operands[1].sizes.channels = 5, "operation 1 (multiply): the second input");
    PREPARING(program[0].operands[1] = hvd_dense(2, 0, HVD_F32, NULL), "operation 0 (add): the second input");
    GIVES(HVD_NULL, hvd_device_prepare(device, NULL, 2, &prepared, &message));

    hvd_device_buffer *x = allocate(BYTES), *squares = allocate(BYTES), *small = allocate(8);
    hvd_device_buffer *both[] = {x, squares};
    prepared = prepare_doubling(device);
    set_last(x, 3);
    SAYS(HVD_REFUSED, "operation 1 (multiply): slot 1 needs 256 bytes", run_doubling(prepared, x, small));
    SAYS(HVD_REFUSED, "overlaps that of slot 1", run_doubling(prepared, x, x));
    SAYS(HVD_REFUSED, "has no buffer", hvd_device_run(prepared, both, 1, &all_rows, 1, &message));
    SAYS(HVD_REFUSED, "operation 0 (add): length 0 must be from 1 to 4, and is 5",
         hvd_device_run(prepared, both, 2, &(size_t){5}, 1, &message));
    // No refused run has doubled it.
    CHECK(((float *)map(x, HVD_MAP_READ))[VALUES - 1] == 3);
    hvd_device_buffer_unmap(x);

    set_last(x, 200);
    SAYS(HVD_OVERFLOW, "operation 1 (multiply)", run_doubling(prepared, x, squares));
    set_last(x, NAN);
    SAYS(HVD_NOT_FINITE, "operation 0 (add)", run_doubling(prepared, x, squares));
    set_last(x, 3);
    OK(run_doubling(prepared, x, squares));
    CHECK(((uint16_t *)map(squares, HVD_MAP_READ))[VALUES - 1] == THIRTY_SIX);
    hvd_device_buffer_close(x), hvd_device_buffer_close(squares), hvd_device_buffer_close(small);
    hvd_prepared_close(prepared);
}

static void on_another_thread(void *(*work)(void *), void *argument) {
    pthread_t thread;
    CHECK(pthread_create(&thread, NULL, work, argument) == 0 && pthread_join(thread, NULL) == 0);
}

static void *map_and_leave(void *buffer) { return map(buffer, HVD_MAP_WRITE); }

static void check_misuse(void) {
    hvd_device *own;
    hvd_device_buffer *x, *squares = allocate(BYTES);
    hvd_prepared *prepared;
    void *data;
    GIVES(HVD_NULL, hvd_device_open(NULL, NULL, &own, &message));
    GIVES(HVD_NULL, hvd_device_open(name, NULL, NULL, &message));
    SAYS(HVD_INVALID, "fastrpc, qemu", hvd_device_open("npu", NULL, &own, &message));
    GIVES(HVD_STRUCT_SIZE, hvd_device_open(name, &(hvd_device_options){0}, &own, &message));
    // This machine has no NPU, and no emulator may stand in for it.
    GIVES(HVD_UNAVAILABLE, hvd_device_open("fastrpc", NULL, &own, &message));
    CHECK(own == NULL && !*hvd_device_describe(own) && !hvd_device_cache_element(own));
    GIVES(HVD_NULL, hvd_device_release_hardware(NULL, &message));
    GIVES(HVD_NULL, hvd_device_allocate(NULL, BYTES, &x, &message));
    GIVES(HVD_INVALID, hvd_device_allocate(device, 0, &x, &message));
    GIVES(HVD_INVALID, hvd_device_allocate(device, SIZE_MAX, &x, &message));
    GIVES(HVD_NULL, hvd_device_import_cl_mem(device, NULL, &x, &message));
    GIVES(HVD_NULL, hvd_device_prepare(NULL, NULL, 0, &prepared, &message));
    GIVES(HVD_NULL, hvd_device_buffer_map(NULL, HVD_MAP_READ, &data, &message));
    GIVES(HVD_NULL, hvd_device_buffer_map(squares, HVD_MAP_READ, NULL, &message));
    GIVES(HVD_INVALID, hvd_device_buffer_map(squares, 0, &data, &message));
    GIVES(HVD_NULL, run_doubling(NULL, squares, squares));
    hvd_device_buffer_unmap(NULL), hvd_device_buffer_unmap(squares), hvd_prepared_cancel(NULL);
    hvd_device_buffer_close(NULL), hvd_prepared_close(NULL), hvd_device_close(NULL);

    // The device is closed before all that it made.
    OK(hvd_device_open(name, NULL, &own, &message));
    OK(hvd_device_allocate(own, BYTES, &x, &message));
    prepared = prepare_doubling(own);
    hvd_device_close(own);
    GIVES(HVD_NULL, run_doubling(prepared, x, NULL));
    GIVES(HVD_NULL, hvd_device_run(prepared, NULL, 2, &all_rows, 1, &message));
    GIVES(HVD_NULL, hvd_device_run(prepared, &x, 1, NULL, 1, &message));

    // Waiting for this mapping would never end.
    on_another_thread(map_and_leave, squares);
    SAYS(HVD_INVALID, "slot 1 is still mapped", run_doubling(prepared, x, squares));
    SAYS(HVD_INVALID, "mapped already", hvd_device_buffer_map(squares, HVD_MAP_READ, &data, &message));
    hvd_device_buffer_unmap(squares);

    set_last(x, 3);
    hvd_prepared_cancel(prepared);
    OK(run_doubling(prepared, x, squares));
    hvd_device_buffer_close(x), hvd_prepared_close(prepared);
    CHECK(((uint16_t *)map(squares, HVD_MAP_READ))[VALUES - 1] == THIRTY_SIX);
    hvd_device_buffer_close(squares);
}

struct counting {
    hvd_prepared *prepared;
    hvd_device_buffer *counts;
    const volatile float *first_count;
};

static void *cancel_once_begun(void *argument) {
    const struct counting *run = argument;
    void *data;
    while (*run->first_count == 0 && !failures) usleep(1000);
    SAYS(HVD_INVALID, "in a run", hvd_device_buffer_map(run->counts, HVD_MAP_READ, &data, &message));
    hvd_prepared_cancel(run->prepared);
    return NULL;
}

// Each operation adds one to the counts, which so tell how far a run has come.
static void check_cancel(void) {
    enum { STEPS = 2000, MOST_ROWS = 8192, CHANNELS = 128 };
    static hvd_operation program[STEPS];
    hvd_shape shape = {.tokens = MOST_ROWS, .tokens_length = HVD_LENGTH(0), .channels = CHANNELS};
    hvd_tensor counts = hvd_dense(0, 0, HVD_F32, &shape);
    hvd_tensor one = hvd_dense(1, 0, HVD_F32, &(hvd_shape){.tokens = 1, .channels = 1});
    for (int step = 0; step < STEPS; step++)
        program[step] = HVD_OPERATION(HVD_OP_ADD, .operands = {counts, one}, .output = counts);
    float *own;
    hvd_device_buffer *buffers[] = {import_memfd(hvd_tensor_end(&counts), &own), allocate(4)};
    *(float *)map(buffers[1], HVD_MAP_WRITE) = 1;
    hvd_device_buffer_unmap(buffers[1]);
    struct counting run = {.counts = buffers[0], .first_count = own};
    OK(hvd_device_prepare(device, program, STEPS, &run.prepared, &message));

    pthread_t thread;
    CHECK(pthread_create(&thread, NULL, cancel_once_begun, &run) == 0);
    GIVES(HVD_CANCELLED, hvd_device_run(run.prepared, buffers, 2, &(size_t){MOST_ROWS}, 1, &message));
    CHECK(pthread_join(thread, NULL) == 0);
    int stopped_at = -1;
    CHECK(sscanf(message.text, "operation %d (add): cancelled", &stopped_at) == 1);
    CHECK(own[0] < STEPS && (own[0] == stopped_at || own[0] == stopped_at + 1));

    own[0] = 0;
    OK(hvd_device_run(run.prepared, buffers, 2, &(size_t){1}, 1, &message));
    CHECK(own[0] == STEPS);
    hvd_prepared_close(run.prepared), hvd_device_buffer_close(buffers[0]), hvd_device_buffer_close(buffers[1]);
}

// As much of OpenCL as the test needs, so that it builds without the headers.
enum { CL_DEVICE_TYPE_DEFAULT = 1, CL_MEM_READ_WRITE = 1 };
int clGetPlatformIDs(unsigned room, void **platforms, unsigned *count);
int clGetDeviceIDs(void *platform, uint64_t type, unsigned room, void **devices, unsigned *count);
void *clCreateContext(void *properties, unsigned count, void **devices, void *notify, void *user, int *status);
void *clCreateCommandQueue(void *context, void *device, uint64_t properties, int *status);
void *clCreateBuffer(void *context, uint64_t flags, size_t bytes, void *host, int *status);
int clEnqueueWriteBuffer(void *queue, void *memory, unsigned blocking, size_t offset, size_t bytes,
                         const void *from, unsigned waits, void *events, void *event);
int clEnqueueReadBuffer(void *queue, void *memory, unsigned blocking, size_t offset, size_t bytes,
                        void *to, unsigned waits, void *events, void *event);
int clReleaseMemObject(void *memory), clReleaseCommandQueue(void *queue), clReleaseContext(void *context);

static void check_cl_mem(void) {
    void *platform, *cl_device, *data;
    CHECK(clGetPlatformIDs(1, &platform, NULL) == 0);
    CHECK(clGetDeviceIDs(platform, CL_DEVICE_TYPE_DEFAULT, 1, &cl_device, NULL) == 0);
    void *context = clCreateContext(NULL, 1, &cl_device, NULL, NULL, NULL);
    void *queue = clCreateCommandQueue(context, cl_device, 0, NULL);
    void *memory = clCreateBuffer(context, CL_MEM_READ_WRITE, BYTES, NULL, NULL);
    hvd_device_options options = {.size = sizeof options, .cl_queue = queue};
    hvd_device *own, *cpu;
    hvd_device_buffer *x, *squares = allocate(BYTES);
    SAYS(HVD_INVALID, "cl_queue", hvd_device_open("cpu", &options, &cpu, &message));
    OK(hvd_device_open("cpu", NULL, &cpu, &message));
    GIVES(HVD_INVALID, hvd_device_import_cl_mem(cpu, memory, &x, &message));
    OK(hvd_device_open("gpu", &options, &own, &message));
    OK(hvd_device_import_cl_mem(own, memory, &x, &message));
    SAYS(HVD_INVALID, "queue", hvd_device_buffer_map(x, HVD_MAP_READ, &data, &message));

    // The write is only queued, and the run must follow it.
    static float values[VALUES] = {[VALUES - 1] = 3};
    hvd_prepared *prepared = prepare_doubling(own);
    CHECK(clEnqueueWriteBuffer(queue, memory, 0, 0, BYTES, values, 0, NULL, NULL) == 0);
    OK(run_doubling(prepared, x, squares));
    CHECK(clEnqueueReadBuffer(queue, memory, 1, 0, BYTES, values, 0, NULL, NULL) == 0);
    CHECK(values[VALUES - 1] == 6);
    CHECK(((uint16_t *)map(squares, HVD_MAP_READ))[VALUES - 1] == THIRTY_SIX);
    hvd_device_buffer_unmap(squares);

    hvd_prepared *on_cpu = prepare_doubling(cpu), *in_other_context = prepare_doubling(device);
    SAYS(HVD_INVALID, "cl_mem", run_doubling(on_cpu, x, squares));
    SAYS(HVD_INVALID, "context", run_doubling(in_other_context, x, squares));

    // The library holds references of its own.
    CHECK(!clReleaseMemObject(memory) && !clReleaseCommandQueue(queue) && !clReleaseContext(context));
    OK(run_doubling(prepared, x, squares));
    CHECK(((uint16_t *)map(squares, HVD_MAP_READ))[VALUES - 1] == THIRTY_SIX + (2 << 10));
    hvd_device_close(own), hvd_device_close(cpu);
    hvd_device_buffer_close(x), hvd_device_buffer_close(squares);
    hvd_prepared_close(prepared), hvd_prepared_close(on_cpu), hvd_prepared_close(in_other_context);
}

// Counts the checks that measured an error.
static void note_check(void *measured, const hvd_check *check) {
    CHECK(check->size == sizeof *check && check->passed && strstr(check->name, "RoPE") && *check->detail);
    *(int *)measured += check->error > 0 && check->error <= check->bound;
}

static void check_self_test(void) {
    int measured = 0;
    hvd_self_test_options options = {sizeof options, "RoPE", note_check, &measured};
    OK(hvd_device_self_test(device, &options, &message));
    CHECK(measured > 1);
    options.only = "no such check";
    GIVES(HVD_INVALID, hvd_device_self_test(device, &options, &message));
    GIVES(HVD_NULL, hvd_device_self_test(NULL, NULL, &message));
}

static void check_precision(void) {
    hvd_device *other;
    int is_npu = !is("cpu");
    CHECK(hvd_device_npu_precision(device) == (is_npu ? HVD_PRECISION_INT16 : 0));
    OK(hvd_device_with_npu_precision(device, HVD_PRECISION_INT8, &other, &message));
    CHECK(hvd_device_npu_precision(other) == (is_npu ? HVD_PRECISION_INT8 : 0));
    hvd_device_close(other);
    SAYS(HVD_INVALID, "precision", hvd_device_with_npu_precision(device, 0, &other, &message));

    hvd_device_options options = {.size = sizeof options, .npu_precision = HVD_PRECISION_F16};
    OK(hvd_device_open(name, &options, &other, &message));
    CHECK(hvd_device_npu_precision(other) == (is_npu ? HVD_PRECISION_F16 : 0));
    hvd_device_close(other);
    options.npu_precision = 99;
    SAYS(HVD_INVALID, "npu_precision", hvd_device_open(name, &options, &other, &message));
    options.size = offsetof(hvd_device_options, npu_precision);
    OK(hvd_device_open(name, &options, &other, &message));
    hvd_device_close(other);
}

// For a DSP that dies in its first program.
static void check_dying(void) {
    hvd_self_test_options options = {.size = sizeof options, .only = "RoPE"};
    SAYS(HVD_ENGINE, "checks failed; RoPE", hvd_device_self_test(device, &options, &message));
}

int main(int argc, char **argv) {
    static const struct {
        const char *name;
        void (*check)(void);
    } parts[] = {
        {"layer", check_layer},   {"memfd", check_memfd},   {"refusals", check_refusals},
        {"misuse", check_misuse}, {"cancel", check_cancel}, {"cl_mem", check_cl_mem},
        {"self_test", check_self_test}, {"dying", check_dying}, {"precision", check_precision},
    };
    name = argv[1];
    OK(hvd_device_open(name, NULL, &device, &message));
    int done = 0;
    for (int word = 2; word < argc && !failures; word++)
        for (size_t part = 0; part < COUNT(parts); part++)
            if (strcmp(argv[word], parts[part].name) == 0) parts[part].check(), done++;
    hvd_device_close(device);
    return failures != 0 || done != argc - 2;
}
