// Makes a video from prompt embeddings, on weight buffers that this program owns.
//
//   cc generate.c $(pkg-config --cflags --libs heterovdiff) -o generate
//   ./generate MODEL EMBEDDINGS.f32 FRAMES WIDTH HEIGHT SEED CUT LATENT.f32 > frames.ppm
//
// EMBEDDINGS.f32 is raw rows of floats. A cut of 0 runs on the NPU alone.

#define _GNU_SOURCE
#include <heterovdiff.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

enum { MOST_ROWS = 512 };

static hvd_message message;

static void check(hvd_status status) {
    if (status != HVD_OK) {
        fprintf(stderr, "%s: %s\n", hvd_status_text(status), message.text);
        exit(1);
    }
}

static void require(int condition, const char *what) {
    if (!condition) {
        perror(what);
        exit(1);
    }
}

// On a phone, take the pages from rpcmem_alloc or a DMA heap and set HVD_DMA_BUF.
static hvd_region shared_pages(size_t bytes) {
    int fd = memfd_create("weights", MFD_CLOEXEC);
    require(fd >= 0 && ftruncate(fd, (off_t)bytes) == 0, "memfd");
    void *data = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    require(data != MAP_FAILED, "mmap");
    return (hvd_region){.data = data, .bytes = bytes, .fd = fd};
}

static hvd_matrix read_embeddings(const char *path, size_t columns) {
    size_t row_bytes = columns * sizeof(float);
    void *data = calloc(MOST_ROWS, row_bytes);
    FILE *file = fopen(path, "rb");
    require(data && file, path);
    size_t rows = fread(data, row_bytes, MOST_ROWS, file);
    fclose(file);
    return (hvd_matrix){data, rows * row_bytes, rows, columns, 0, HVD_F32};
}

struct output {
    FILE *latent;
    size_t width, height;
};

static int32_t save_latent(void *user, size_t video, const float *latent, size_t count) {
    (void)video;
    return fwrite(latent, sizeof(float), count, ((struct output *)user)->latent) != count;
}

static int32_t print_frame(void *user, size_t video, size_t frame, const float *rgb) {
    (void)video, (void)frame;
    const struct output *output = user;
    size_t pixels = output->width * output->height;
    printf("P6\n%zu %zu\n255\n", output->width, output->height);
    for (size_t at = 0; at < 3 * pixels; at++) {
        putchar((int)(rgb[at % 3 * pixels + at / 3] * 127.5f + 128.0f));
    }
    return ferror(stdout);
}

static void show_progress(void *user, size_t done, size_t total) {
    (void)user;
    fprintf(stderr, "block %zu of %zu%c", done, total, done == total ? '\n' : '\r');
}

int main(int argc, char **argv) {
    if (argc != 9) {
        fprintf(stderr, "usage: %s MODEL EMBEDDINGS FRAMES WIDTH HEIGHT SEED CUT LATENT\n", argv[0]);
        return 2;
    }
    hvd_model *model;
    hvd_model_sizes sizes = {.size = sizeof sizes};
    check(hvd_model_open(argv[1], &model, &message));
    check(hvd_model_get_sizes(model, &sizes, &message));

    hvd_region *weights = calloc(sizes.blocks, sizeof *weights);
    require(weights != NULL, "calloc");
    for (size_t block = 0; block < sizes.blocks; block++) {
        weights[block] = shared_pages(sizes.region_bytes);
        hvd_buffer region = {weights[block].data, weights[block].bytes};
        check(hvd_model_fill_block(model, block, &region, &message));
    }
    hvd_pipeline *pipeline;
    hvd_pipeline_options options = {
        .size = sizeof options, .weights = weights, .weight_count = sizes.blocks};
    check(hvd_pipeline_open(model, &options, &pipeline, &message));
    hvd_model_close(model);

    hvd_matrix prompt = read_embeddings(argv[2], sizes.text_dim);
    uint64_t seed = strtoull(argv[6], NULL, 10);
    struct output output = {fopen(argv[8], "wb"), (size_t)atoi(argv[4]), (size_t)atoi(argv[5])};
    require(output.latent != NULL, argv[8]);
    hvd_generate_args args = {
        .size = sizeof args,
        .prompts = &prompt,
        .count = 1,
        .seeds = &seed,
        .frames = (uint32_t)atoi(argv[3]),
        .width = (uint32_t)output.width,
        .height = (uint32_t)output.height,
        .schedule = atoi(argv[7]) ? HVD_SCHEDULE_CUT : HVD_SCHEDULE_NPU,
        .cut = (uint32_t)atoi(argv[7]),
        .user = &output,
        .on_latent = save_latent,
        .on_frame = print_frame,
        .on_progress = show_progress,
    };
    check(hvd_generate(pipeline, &args, &message));
    require(fclose(output.latent) == 0, argv[8]);

    hvd_pipeline_close(pipeline);
    for (size_t block = 0; block < sizes.blocks; block++) {
        munmap(weights[block].data, weights[block].bytes);
        close(weights[block].fd);
    }
    free(weights);
    free(prompt.data);
    return 0;
}
