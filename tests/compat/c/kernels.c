/* C that was written for release 490fede, and calls each NPU kernel. It runs on the host's shared
 * library, and under QEMU on the DSP's static one. */

#include "symbols.h"

enum { SIDE = 32 };

static float input[SIDE][SIDE], identity[SIDE][SIDE], output[SIDE][SIDE];
static uint16_t halves[SIDE][SIDE], results[SIDE][SIDE], zeros[SIDE][SIDE];
static _Alignas(2048) uint16_t tile[SIDE * SIDE];
static _Alignas(4) char stored[(SIDE + 4) * SIDE];
static char scratch[64 << 10];
static hvd_message message;

#define F32(array) ((hvd_matrix){array, sizeof array, SIDE, SIDE, 0, HVD_F32})
#define F16(array) ((hvd_matrix){array, sizeof array, SIDE, SIDE, 0, HVD_F16})
#define TRY(call) \
    if ((call) != HVD_OK) return message.text
#define EACH_VALUE                       \
    for (int row = 0; row < SIDE; row++) \
        for (int column = 0; column < SIDE; column++)
/* Compares `output` with an expression of `row` and `column`. */
#define EXPECT(value, failure) \
    EACH_VALUE if (!(__builtin_fabsf(output[row][column] - (value)) <= 0.01f)) return failure
/* Copies FP16 values to `output`, by way of a tile. */
#define WIDEN(array)                                        \
    TRY(hvd_to_tiles(&npu, &F16(array), &tiles, &message)); \
    TRY(hvd_from_tiles(&npu, &tiles, &F32(output), &message))

/* Returns null, or what went wrong. */
const char *run_kernels(void *vtcm, size_t vtcm_bytes) {
    hvd_npu npu = {.size = released_hvd_npu, .vtcm = {vtcm, vtcm_bytes}};
    hvd_buffer tiles = {tile, sizeof tile};
    hvd_weights weights = {stored, sizeof stored, SIDE, SIDE};
    hvd_needs needs;
    EACH_VALUE input[row][column] = (row + column) % 2, identity[row][column] = row == column;

    TRY(hvd_cast(&npu, &F32(input), &F16(halves), &message));
    TRY(hvd_exp2(&npu, &F16(halves), &F16(results), &message));
    WIDEN(results);
    EXPECT(1 + input[row][column], "exp2 of 0 and 1 is wrong");

    TRY(hvd_quantise(&F32(identity), &weights, &message));
    TRY(hvd_dequant(&npu, &weights, &tiles, &message));
    TRY(hvd_from_tiles(&npu, &tiles, &F32(output), &message));
    EXPECT(identity[row][column], "dequantisation is wrong");

    hvd_gemm_args gemm = {released_hvd_gemm_args, F32(input), F32(output), .weights = weights};
    TRY(hvd_gemm_needs(&gemm, &needs, &message));
    if (needs.scratch_bytes > sizeof scratch) return "GEMM needs more scratch";
    gemm.scratch = (hvd_buffer){scratch, needs.scratch_bytes};
    TRY(hvd_gemm(&npu, &gemm, &message));
    EXPECT(input[row][column], "a product with the identity is wrong");

    /* Equal keys, so each query gives the mean of the values up to its own. */
    hvd_attention_args attention = {released_hvd_attention_args, F16(halves), F16(zeros), F16(halves),
                                    .output = F16(results), .head_dim = SIDE, .flags = HVD_CAUSAL};
    TRY(hvd_attention_needs(&attention, &needs, &message));
    if (needs.scratch_bytes > sizeof scratch) return "attention needs more scratch";
    if (hvd_attention(&npu, &attention, NULL) != HVD_NULL) return "a null scratch was accepted";
    attention.scratch = (hvd_buffer){scratch, needs.scratch_bytes};
    TRY(hvd_attention(&npu, &attention, &message));
    WIDEN(results);
    EXPECT((float)((row + 1 + column % 2) / 2) / (row + 1), "attention is wrong");
    return NULL;
}

#if __STDC_HOSTED__
#include <stdio.h>

int main(void) {
    static char vtcm[HVD_VTCM_ENOUGH];
    const char *failure = run_kernels(vtcm, sizeof vtcm);
    if (failure) fprintf(stderr, "%s\n", failure);
    return failure != NULL;
}
#endif
