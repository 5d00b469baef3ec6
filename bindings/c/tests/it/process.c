// Forks, callbacks that call back, and a closed stderr. Usage: process MODEL PART [DEVICE...]

#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "expect.h"

// A process that hangs is ended after this many seconds.
enum { PATIENCE = 60 };

#define REFUSED(code, call) (GIVES(code, call), CHECK(strstr(message.text, "fork")))
#define IN_A_CHILD(...)                                            \
    do {                                                           \
        int status, child = fork();                                \
        if (child == 0) {                                          \
            alarm(PATIENCE / 2);                                   \
            __VA_ARGS__;                                           \
            exit(failures != 0);                                   \
        }                                                          \
        CHECK(waitpid(child, &status, 0) == child && status == 0); \
    } while (0)

static const char *path;
static hvd_model *model;
static float latent[64];

static hvd_pipeline *open_pipeline(void) {
    hvd_pipeline *pipeline;
    if (!model) GIVES(HVD_OK, hvd_model_open(path, &model, &message));
    GIVES(HVD_OK, hvd_pipeline_open(model, NULL, &pipeline, &message));
    return pipeline;
}

// `user` is a function to run in the callback, or null.
static int32_t take_latent(void *user, size_t video, const float *values, size_t count) {
    CHECK(video == 0 && count == 64);
    memcpy(latent, values, sizeof latent);
    if (user) ((void (*)(void))user)();
    return 0;
}

static int32_t take_frame(void *user, size_t video, size_t frame, const float *rgb) {
    (void)user, (void)video, (void)frame, (void)rgb;
    return 0;
}

static hvd_status generate(hvd_pipeline *pipeline, void (*in_callback)(void)) {
    static float values[1024] = {0.5f};
    hvd_model_sizes sizes = {.size = sizeof sizes};
    hvd_status status = hvd_model_get_sizes(model, &sizes, &message);
    hvd_matrix prompt = {.data = values, .bytes = sizeof values, .rows = 1,
                         .columns = sizes.text_dim, .element = HVD_F32};
    hvd_generate_args args = {
        .size = sizeof args, .prompts = &prompt, .count = 1, .frames = 1, .width = 16, .height = 16,
        .schedule = HVD_SCHEDULE_NPU, .user = in_callback, .on_latent = take_latent,
        .on_frame = take_frame};
    memset(latent, 0, sizeof latent);
    return status ? status : hvd_generate(pipeline, &args, &message);
}

static void pipelines(void) {
    IN_A_CHILD(GIVES(HVD_OK, generate(open_pipeline(), NULL)));

    hvd_pipeline *used = open_pipeline(), *unused = open_pipeline();
    float expected[64];
    GIVES(HVD_OK, generate(used, NULL));
    memcpy(expected, latent, sizeof latent);
#define REPEATS(pipeline) \
    (GIVES(HVD_OK, generate(pipeline, NULL)), CHECK(!memcmp(latent, expected, sizeof latent)))
    IN_A_CHILD(
        REFUSED(HVD_INVALID, generate(used, NULL));
        hvd_pipeline_close(used);
        REPEATS(unused);
        hvd_pipeline_close(unused);
        hvd_model_close(model), model = NULL;
        REPEATS(open_pipeline()));
    IN_A_CHILD(execlp("true", "true", NULL), failures++);
    REPEATS(used);
}

struct squaring {
    hvd_device *device;
    hvd_prepared *prepared;
    hvd_device_buffer *buffer;
};

// Enough values for the CPU to share among its threads.
enum { ROWS = 1024, COLUMNS = 64 };

static struct squaring open_squaring(const char *name) {
    struct squaring it;
    hvd_shape shape = {.tokens = ROWS, .heads = 1, .channels = COLUMNS};
    hvd_tensor x = hvd_dense(0, 0, HVD_F32, &shape);
    hvd_operation square = HVD_OPERATION(HVD_OP_MULTIPLY, .operands = {x, x}, .output = x);
    GIVES(HVD_OK, hvd_device_open(name, NULL, &it.device, &message));
    GIVES(HVD_OK, hvd_device_prepare(it.device, &square, 1, &it.prepared, &message));
    GIVES(HVD_OK, hvd_device_allocate(it.device, ROWS * COLUMNS * sizeof(float), &it.buffer, &message));
    return it;
}

static void check_squaring(struct squaring it) {
    void *data;
    GIVES(HVD_OK, hvd_device_buffer_map(it.buffer, HVD_MAP_WRITE, &data, &message));
    *(float *)data = 3;
    hvd_device_buffer_unmap(it.buffer);
    GIVES(HVD_OK, hvd_device_run(it.prepared, &it.buffer, 1, NULL, 0, &message));
    GIVES(HVD_OK, hvd_device_buffer_map(it.buffer, HVD_MAP_READ, &data, &message));
    CHECK(*(float *)data == 9);
    hvd_device_buffer_unmap(it.buffer);
}

static void close_squaring(struct squaring it) {
    hvd_prepared_close(it.prepared);
    hvd_device_buffer_close(it.buffer);
    hvd_device_close(it.device);
}

static void reopen_in_child(const char *name) {
    hvd_device *device;
    hvd_gpu *gpu;
    if (strcmp(name, "gpu") == 0) {
        REFUSED(HVD_UNAVAILABLE, hvd_device_open(name, NULL, &device, &message));
        REFUSED(HVD_UNAVAILABLE, hvd_gpu_open(NULL, &gpu, &message));
    } else if (strcmp(name, "qemu") == 0) {
        REFUSED(HVD_ENGINE, hvd_device_open(name, NULL, &device, &message));
    } else {
        check_squaring(open_squaring(name));
    }
}

static void device(const char *name) {
    struct squaring it = open_squaring(name);
    hvd_device_buffer *buffer;
    void *data;
    check_squaring(it);
    IN_A_CHILD(
        REFUSED(HVD_INVALID, hvd_device_run(it.prepared, &it.buffer, 1, NULL, 0, &message));
        REFUSED(HVD_INVALID, hvd_device_allocate(it.device, 4, &buffer, &message));
        REFUSED(HVD_INVALID, hvd_device_buffer_map(it.buffer, HVD_MAP_WRITE, &data, &message));
        REFUSED(HVD_INVALID, hvd_device_self_test(it.device, NULL, &message));
        CHECK(*hvd_device_describe(it.device));
        close_squaring(it);
        reopen_in_child(name));
    check_squaring(it);
    close_squaring(it);
    IN_A_CHILD(reopen_in_child(name));
}

static hvd_pipeline *outer, *inner;

static void enter_outer(void) {
    GIVES(HVD_INVALID, generate(outer, NULL));
    CHECK(strstr(message.text, "callback"));
    hvd_pipeline_close(outer);
}

static void enter_both(void) {
    enter_outer();
    GIVES(HVD_OK, generate(inner, enter_outer));
    hvd_model *another;
    IN_A_CHILD(REFUSED(HVD_INVALID, hvd_model_open(path, &another, &message)));
}

static void callbacks(void) {
    outer = open_pipeline(), inner = open_pipeline();
    GIVES(HVD_OK, generate(outer, enter_both));
    GIVES(HVD_OK, generate(outer, NULL));
}

static void closed(void) {
    hvd_device *npu;
    hvd_device_buffer *buffer;
    GIVES(HVD_OK, hvd_device_open("model", NULL, &npu, &message));
    int kept = dup(STDERR_FILENO);
    close(STDERR_FILENO);
    hvd_status status = hvd_device_allocate(npu, 64, &buffer, &message);
    ssize_t written = write(STDERR_FILENO, "note", 4);
    dup2(kept, STDERR_FILENO);
    CHECK(status == HVD_OK && written < 0);
}

int main(int argc, char **argv) {
    alarm(PATIENCE);
    path = argv[1];
    if (strcmp(argv[2], "pipelines") == 0) pipelines();
    else if (strcmp(argv[2], "callbacks") == 0) callbacks();
    else if (strcmp(argv[2], "closed") == 0) closed();
    else for (int index = 3; index < argc; index++) device(argv[index]);
    return failures != 0;
}
