// Usage: MODEL CACHE FROZEN, under the fake Adreno driver, which starts no kernel while FROZEN exists.

#define _DEFAULT_SOURCE
#include <heterovdiff.h>
#include <string.h>
#include <unistd.h>

#include "expect.h"

static const char *frozen;
static float first[64];
static size_t latents, asked;

static void freeze(void *user, size_t done, size_t total) {
    (void)user, (void)done, (void)total;
    fclose(fopen(frozen, "w"));
}

// The driver's log says when a kernel is held up.
static int32_t is_stalled(void *log) {
    char line[256];
    int found = 0;
    FILE *file = fopen(log, "r");
    while (fgets(line, sizeof line, file)) found |= strcmp(line, "frozen\n") == 0;
    fclose(file);
    return found;
}

// Late enough that the next call has come to wait for the device.
static int32_t thaw(void *user) {
    (void)user;
    if (++asked == 10) unlink(frozen);
    return 0;
}

static int32_t compare(void *user, size_t video, const float *latent, size_t count) {
    (void)user, (void)video;
    if (latents++ == 0) memcpy(first, latent, sizeof first);
    CHECK(count == 64 && memcmp(first, latent, sizeof first) == 0);
    return 0;
}

static int maps_a_region(void) {
    char line[512];
    int found = 0;
    FILE *maps = fopen("/proc/self/maps", "r");
    while (fgets(line, sizeof line, maps)) found |= strstr(line, "memfd:hetero") != NULL;
    fclose(maps);
    return found;
}

int main(int argc, char **argv) {
    static float values[1024] = {0.5f};
    char log[4096];
    hvd_model *model;
    hvd_pipeline *pipeline;
    hvd_model_sizes sizes = {.size = sizeof sizes};
    hvd_gpu_options gpu = {.size = sizeof gpu, .cache = argv[2]};
    hvd_pipeline_options options = {.size = sizeof options, .gpu = &gpu};
    frozen = argv[argc - 1];
    snprintf(log, sizeof log, "%s/log", argv[2]);
    GIVES(HVD_OK, hvd_model_open(argv[1], &model, &message));
    GIVES(HVD_OK, hvd_model_get_sizes(model, &sizes, &message));
    GIVES(HVD_OK, hvd_pipeline_open(model, &options, &pipeline, &message));
    hvd_matrix prompt = {values, sizeof values, 2, sizes.text_dim, 0, HVD_F32};
    hvd_generate_args args = {
        .size = sizeof args, .prompts = &prompt, .count = 1, .frames = 1, .width = 16, .height = 16,
        .steps = 1, .schedule = HVD_SCHEDULE_GPU, .on_latent = compare, .user = log};
    GIVES(HVD_OK, hvd_generate(pipeline, &args, &message));

    args.on_progress = freeze, args.should_cancel = is_stalled;
    GIVES(HVD_CANCELLED, hvd_generate(pipeline, &args, &message));
    args.on_progress = NULL, args.should_cancel = thaw;
    GIVES(HVD_OK, hvd_generate(pipeline, &args, &message));
    CHECK(latents == 2 && maps_a_region());
    hvd_pipeline_close(pipeline);
    hvd_model_close(model);
    CHECK(!maps_a_region());
    return failures != 0;
}
