// Pipelines in forked children and in callbacks. Usage: forked_pipelines MODEL forks|callbacks

#include "fork.h"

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

static void forks(void) {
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

int main(int argc, char **argv) {
    alarm(PATIENCE);
    path = argv[1];
    strcmp(argv[argc - 1], "forks") == 0 ? forks() : callbacks();
    return failures != 0;
}
