// Runs one causal attention on a device, and compares it with plain C.
// Usage: attention [DEVICE], which is fastrpc (the default, and the real NPU), qemu, model, gpu or cpu.

#include <heterovdiff.h>
#include <math.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { TOKENS = 40, HEADS = 2, CHANNELS = 64 };

typedef float tensor[TOKENS][HEADS][CHANNELS];

// The one buffer, which is slot 0 of the program.
struct tensors {
    tensor queries, keys, values, output;
};

static hvd_message message;

#define TRY(call) \
    if ((call) != HVD_OK) fprintf(stderr, "%s\n", message.text), exit(1)
#define TENSOR(name) hvd_dense(0, offsetof(struct tensors, name), HVD_F32, &shape)

static void fill(struct tensors *data) {
    for (int token = 0; token < TOKENS; token++)
        for (int head = 0; head < HEADS; head++)
            for (int at = 0; at < CHANNELS; at++) {
                data->queries[token][head][at] = (float)(2 * drand48() - 1) * 2;
                data->keys[token][head][at] = (float)(2 * drand48() - 1) * 2;
                data->values[token][head][at] = (float)(2 * drand48() - 1);
            }
}

// The output's relative L1 error.
static double compare(const struct tensors *data) {
    double error = 0, size = 0;
    for (int query = 0; query < TOKENS; query++)
        for (int head = 0; head < HEADS; head++) {
            double total = 0, sums[CHANNELS] = {0};
            for (int key = 0; key <= query; key++) {
                double score = 0;
                for (int at = 0; at < CHANNELS; at++)
                    score += data->queries[query][head][at] * data->keys[key][head][at];
                double weight = exp(score / sqrt(CHANNELS));
                total += weight;
                for (int at = 0; at < CHANNELS; at++) sums[at] += weight * data->values[key][head][at];
            }
            for (int at = 0; at < CHANNELS; at++) {
                error += fabs(data->output[query][head][at] - sums[at] / total);
                size += fabs(sums[at] / total);
            }
        }
    return error / size;
}

int main(int argc, char **argv) {
    const char *name = argc > 1 ? argv[1] : "fastrpc";
    hvd_device *npu;
    hvd_prepared *prepared;
    hvd_device_buffer *buffer;
    void *data;

    TRY(hvd_device_open(name, NULL, &npu, &message));
    hvd_shape shape = {.tokens = TOKENS, .heads = HEADS, .channels = CHANNELS};
    hvd_operation attention = HVD_OPERATION(HVD_OP_ATTENTION, .flags = HVD_CAUSAL,
        .operands = {TENSOR(queries), TENSOR(keys), TENSOR(values)}, .output = TENSOR(output));
    TRY(hvd_device_prepare(npu, &attention, 1, &prepared, &message));
    TRY(hvd_device_allocate(npu, sizeof(struct tensors), &buffer, &message));
    TRY(hvd_device_buffer_map(buffer, HVD_MAP_WRITE, &data, &message));
    fill(data);
    hvd_device_buffer_unmap(buffer);
    TRY(hvd_device_run(prepared, &buffer, 1, NULL, 0, &message));

    TRY(hvd_device_buffer_map(buffer, HVD_MAP_READ, &data, &message));
    double error = compare(data), bound = strcmp(name, "gpu") == 0 ? 0.03 : 0.01;
    printf("%s: relative L1 error %.5f, bound %g\n", hvd_device_describe(npu), error, bound);
    hvd_device_buffer_close(buffer);
    hvd_prepared_close(prepared);
    hvd_device_close(npu);
    return !(error <= bound);
}
