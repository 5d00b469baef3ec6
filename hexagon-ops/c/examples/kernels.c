/* Calls each kernel and runs a program, and compares them with plain C. It needs no C library, so it
 * fits any skel: acquire VTCM, lock HMX, and call run_kernels. `cargo xtask embed --check` runs it
 * under QEMU. */

#include "heterovdiff_kernels.h"

enum { TOKENS = 40, HEAD_DIM = 64, HEADS = 2, WIDTH = HEADS * HEAD_DIM };
/* One projection gives two query heads, one key head and one value head, side by side. */
enum { KEY_COLUMN = WIDTH, VALUE_COLUMN = KEY_COLUMN + HEAD_DIM, FUSED = VALUE_COLUMN + HEAD_DIM };

typedef uint16_t half;

static float hidden[TOKENS][WIDTH], layer[FUSED][WIDTH];
static half halves[TOKENS][WIDTH], fused[TOKENS][FUSED], output[TOKENS][WIDTH];
static _Alignas(4) char stored[(WIDTH + 4) * FUSED];
static _Alignas(2048) half tiles[FUSED / 32][WIDTH / 32][1024];
static char scratch[128 << 10], plan[256];
static hvd_message message;

#define MATRIX(array, type)                                                                        \
    ((hvd_matrix){.data = array,                                                                   \
                  .bytes = sizeof array,                                                           \
                  .rows = sizeof array / sizeof array[0],                                          \
                  .columns = sizeof array[0] / sizeof array[0][0],                                 \
                  .element = type})

#define TRY(call)                                                                                  \
    if ((call) != HVD_OK) return message.text

static const hvd_weights weights = {stored, sizeof stored, WIDTH, FUSED};

/* Some columns of `fused`, in place. */
static hvd_matrix fused_columns(size_t first, size_t count) {
    size_t bytes = sizeof fused - first * sizeof(half);
    return (hvd_matrix){&fused[0][first], bytes, TOKENS, count, FUSED, HVD_F16};
}

/* A real pool hands the jobs to its HVX threads, runs the lead meanwhile, and waits for them. */
static void run_phase(void *pool, void *phase, size_t jobs, hvd_job job, hvd_lead lead) {
    (void)pool;
    lead(phase);
    while (jobs > 0) job(phase, --jobs);
}

static float value_of(half bits) {
    union { uint32_t bits; float value; } wide = {(uint32_t)(bits & 0x7FFF) << 13};
    return (bits >> 15 ? -0x1p112f : 0x1p112f) * wide.value;
}

static float exponential(float x) {
    float y = x / 16, power = 1;
    for (int term = 8; term > 0; term--) power = 1 + power * y / (float)term;
    for (int step = 0; step < 4; step++) power *= power;
    return power;
}

static int differs(float found, float expected, float tolerance) {
    return !(__builtin_fabsf(found - expected) <= tolerance);
}

/* From -127 to 127. */
static float next_int8(void) {
    static uint32_t state = 1;
    state = state * 1664525 + 1013904223;
    return (float)((state >> 16) % 255) - 127;
}

static const char *cast_and_exp2(const hvd_npu *npu) {
    TRY(hvd_cast(npu, &MATRIX(hidden, HVD_F32), &MATRIX(halves, HVD_F16), &message));
    TRY(hvd_exp2(npu, &MATRIX(halves, HVD_F16), &MATRIX(output, HVD_F16), &message));
    for (int token = 0; token < TOKENS; token++)
        for (int at = 0; at < WIDTH; at++) {
            float x = hidden[token][at], power = exponential(x * 0.69314718f);
            if (value_of(halves[token][at]) != x) return "the cast is wrong";
            if (differs(value_of(output[token][at]), power, power * 0.002f)) return "exp2 is wrong";
        }
    return NULL;
}

static const char *dequantise(const hvd_npu *npu) {
    TRY(hvd_quantise(&MATRIX(layer, HVD_F32), &weights, &message));
    TRY(hvd_dequant(npu, &weights, &(hvd_buffer){tiles, sizeof tiles}, &message));
    for (int out = 0; out < FUSED; out++)
        for (int in = 0; in < WIDTH; in++) {
            half found = tiles[out / 32][in / 32][in % 32 / 2 * 64 + out % 32 * 2 + in % 2];
            if (differs(value_of(found), layer[out][in], 1e-5f)) return "dequantisation is wrong";
        }
    return NULL;
}

static const char *project(const hvd_npu *npu) {
    hvd_gemm_args args = {
        .size = sizeof args,
        .input = MATRIX(hidden, HVD_F32),
        .output = MATRIX(fused, HVD_F16),
        .weights = weights,
        .scratch = {scratch, sizeof scratch},
    };
    TRY(hvd_gemm(npu, &args, &message));
    for (int token = 0; token < TOKENS; token++)
        for (int out = 0; out < FUSED; out++) {
            float sum = 0;
            for (int in = 0; in < WIDTH; in++) sum += hidden[token][in] * layer[out][in];
            if (differs(value_of(fused[token][out]), sum, 0.005f)) return "the GEMM is wrong";
        }
    return NULL;
}

static int attention_differs(int query, int first) {
    float total = 0, sums[HEAD_DIM] = {0};
    for (int key = 0; key <= query; key++) {
        float score = 0;
        for (int at = 0; at < HEAD_DIM; at++)
            score += value_of(fused[query][first + at]) * value_of(fused[key][KEY_COLUMN + at]);
        float weight = exponential(score / 8);
        total += weight;
        for (int at = 0; at < HEAD_DIM; at++)
            sums[at] += weight * value_of(fused[key][VALUE_COLUMN + at]);
    }
    for (int at = 0; at < HEAD_DIM; at++)
        if (differs(value_of(output[query][first + at]), sums[at] / total, 0.005f)) return 1;
    return 0;
}

static const char *attend(const hvd_npu *npu) {
    hvd_attention_args args = {
        .size = sizeof args,
        .queries = fused_columns(0, WIDTH),
        .keys = fused_columns(KEY_COLUMN, HEAD_DIM),
        .values = fused_columns(VALUE_COLUMN, HEAD_DIM),
        .output = MATRIX(output, HVD_F16),
        .head_dim = HEAD_DIM,
        .flags = HVD_CAUSAL,
    };
    hvd_needs needs;
    TRY(hvd_attention_needs(&args, &needs, &message));
    if (needs.scratch_bytes > sizeof scratch) return "attention needs more scratch";
    if (hvd_attention(npu, &args, NULL) != HVD_NULL) return "a null scratch was accepted";
    args.scratch = (hvd_buffer){scratch, needs.scratch_bytes};
    TRY(hvd_attention(npu, &args, &message));
    for (int query = 0; query < TOKENS; query++)
        for (int head = 0; head < HEADS; head++)
            if (attention_differs(query, head * HEAD_DIM)) return "attention is wrong";
    return NULL;
}

static int32_t is_set(void *flag) { return *(volatile int32_t *)flag; }

/* gated = silu(hidden layer) * fused, as a program. `project` has left that product in `fused`. */
static const char *run_program(const hvd_npu *npu) {
    enum { WEIGHTS, HIDDEN, FACTORS, GATED, SLOTS };
    static float gated[TOKENS][FUSED];
    static hvd_operation program[2];
    hvd_shape narrow = {.tokens = TOKENS, .tokens_length = HVD_LENGTH(0), .channels = WIDTH};
    hvd_shape wide = {.tokens = TOKENS, .tokens_length = HVD_LENGTH(0), .channels = FUSED};
    hvd_tensor matrix = hvd_int8_matrix(WEIGHTS, 0, WIDTH, FUSED), gate = hvd_local(0, HVD_F16, &wide);
    program[0] = HVD_OPERATION(HVD_OP_GEMM, .output = gate,
                               .operands = {hvd_dense(HIDDEN, 0, HVD_F32, &narrow), matrix});
    program[1] = HVD_OPERATION(HVD_OP_SILU, .output = hvd_dense(GATED, 0, HVD_F32, &wide),
                               .operands = {gate, hvd_dense(FACTORS, 0, HVD_F16, &wide)});
    hvd_buffer buffers[SLOTS] = {
        {stored, sizeof stored}, {hidden, sizeof hidden}, {fused, sizeof fused}, {gated, sizeof gated}};
    TRY(hvd_quantise_matrix(&matrix, layer[0], FUSED * WIDTH, &buffers[WEIGHTS], &message));

    size_t tokens = TOKENS + 1;
    int32_t cancelled = 1;
    hvd_program_args args = {
        .size = sizeof args,
        .operations = program, .operation_count = 2,
        .buffers = buffers, .buffer_count = SLOTS,
        .lengths = &tokens, .length_count = 1,
        .plan = {plan, sizeof plan},
        .should_cancel = is_set, .user = &cancelled,
    };
    hvd_needs needs;
    TRY(hvd_program_needs(&args, &needs, &message));
    if (needs.scratch_bytes > sizeof scratch) return "the program needs more scratch";
    args.scratch = (hvd_buffer){scratch, needs.scratch_bytes};
    if (hvd_program_run(npu, &args, NULL) != HVD_REFUSED) return "too many tokens were accepted";
    tokens = TOKENS - 1;
    if (hvd_program_run(npu, &args, NULL) != HVD_CANCELLED) return "the run was not cancelled";
    cancelled = 0;
    TRY(hvd_program_run(npu, &args, &message));
    for (size_t token = 0; token < TOKENS; token++)
        for (int out = 0; out < FUSED; out++) {
            float x = value_of(fused[token][out]);
            float expected = token < tokens ? x * x / (1 + exponential(-x)) : 0;
            if (differs(gated[token][out], expected, 0.002f + expected * 0.004f))
                return "the program is wrong";
        }
    return NULL;
}

/* Returns null, or what went wrong. */
const char *run_kernels(void *vtcm, size_t vtcm_bytes) {
    for (int at = 0; at < WIDTH; at++) {
        for (int token = 0; token < TOKENS; token++) hidden[token][at] = next_int8() / 64;
        /* The largest INT8 value in every row makes INT8 hold these weights exactly. */
        for (int out = 0; out < FUSED; out++) layer[out][at] = (at ? next_int8() : 127) / 1024;
    }
    hvd_npu npu = {.size = sizeof npu, .vtcm = {vtcm, vtcm_bytes}, .run_phase = run_phase};
    const char *failure = cast_and_exp2(&npu);
    if (!failure) failure = dequantise(&npu);
    if (!failure) failure = project(&npu);
    if (!failure) failure = attend(&npu);
    return failure ? failure : run_program(&npu);
}
