// Usage: MODEL CACHE LOST, under the fake Adreno driver, whose device is lost once LOST exists.

#include <heterovdiff.h>

#include "expect.h"

static size_t blocks_left = 1, latents, frames;
static const char *lost;

static void count_blocks(void *user, size_t done, size_t total) {
    (void)user;
    blocks_left = total - done;
}

static int32_t is_denoised(void *user) {
    (void)user;
    return blocks_left == 0;
}

static int32_t count_latents(void *user, size_t video, const float *latent, size_t count) {
    (void)user, (void)video, (void)latent, (void)count;
    latents++;
    return 0;
}

static int32_t lose_the_gpu(void *user, size_t video, size_t frame, const float *rgb) {
    (void)user, (void)video, (void)rgb;
    CHECK(frame == frames++);
    return fclose(fopen(lost, "w"));
}

int main(int argc, char **argv) {
    static float values[1024] = {0.5f};
    hvd_model *model;
    hvd_pipeline *pipeline;
    hvd_model_sizes sizes = {.size = sizeof sizes};
    hvd_gpu_options gpu = {.size = sizeof gpu, .cache = argv[2]};
    hvd_pipeline_options options = {.size = sizeof options, .gpu = &gpu};
    lost = argv[argc - 1];
    GIVES(HVD_OK, hvd_model_open(argv[1], &model, &message));
    GIVES(HVD_OK, hvd_model_get_sizes(model, &sizes, &message));
    GIVES(HVD_OK, hvd_pipeline_open(model, &options, &pipeline, &message));
    hvd_matrix prompt = {values, sizeof values, 2, sizes.text_dim, 0, HVD_F32};
    hvd_generate_args args = {
        .size = sizeof args, .prompts = &prompt, .count = 1, .frames = 5, .width = 16, .height = 16,
        .steps = 1, .schedule = HVD_SCHEDULE_NPU, .on_latent = count_latents,
        .on_progress = count_blocks, .should_cancel = is_denoised};
    GIVES(HVD_CANCELLED, hvd_generate(pipeline, &args, &message));
    CHECK(latents == 1);

    latents = 0;
    args.schedule = HVD_SCHEDULE_CUT, args.should_cancel = NULL, args.on_frame = lose_the_gpu;
    GIVES(HVD_OK, hvd_generate(pipeline, &args, &message));
    CHECK(latents == 1 && frames == 5);
    hvd_pipeline_close(pipeline);
    hvd_model_close(model);
    return failures != 0;
}
