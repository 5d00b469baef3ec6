// output = epilogue(steps * (levels . tiles) * scales + bias + adapter), from a tile's integer sums.
// Offsets into matrices and vectors count 16 bytes; those into tensors count quads.

#define STORE 0
#define GELU 1
#define ADD 2
#define SUMS 3

#define GEMM_PARAMETERS                                                                                               \
    uint rows, uint columns, uint words, __global const uint4 *restrict levels, __global const uint4 *restrict steps, \
        uint first_row, __global const uint4 *restrict weights, uint tiles_at, uint scales_at,                        \
        __global const float4 *restrict biases, uint bias_at, __global const uint4 *restrict low_levels,              \
        __global const uint4 *restrict low_steps, __global const uint4 *restrict up, uint rank_words,                 \
        uint up_tiles_at, uint up_scales_at, __global const float4 *restrict gates, uint gate_at, uint table_gate_at, \
        uint epilogue, __global const void *residual, uint residual_element, uint residual_at, uint residual_stride,  \
        __global void *output, uint element, uint output_at, uint stride
#define GEMM_ARGUMENTS                                                                                                \
    rows, columns, words, levels, steps, first_row, weights, tiles_at, scales_at, biases, bias_at, low_levels,        \
        low_steps, up, rank_words, up_tiles_at, up_scales_at, gates, gate_at, table_gate_at, epilogue, residual,      \
        residual_element, residual_at, residual_stride, output, element, output_at, stride

// One tile of (x down) up. The rank is shallow, so its words come straight from the cache.
INLINE int16 adapter_sums(int16 sums, __global const uint4 *restrict low, __global const uint4 *restrict up,
                          uint words) {
#pragma unroll SHALLOW_UNROLL
    for (int word = 0; word < (int)words; ++word)
        sums = signed_product(sums, WORDS(low, word), biased(WORDS(up, word)));
    return sums;
}

INLINE uint finish_row(float4 v, uint row, uint x, GEMM_PARAMETERS) {
    if (row >= rows) return 0;
    if (epilogue == ADD) v += load_quad(residual, residual_element, residual_at + row * residual_stride + x);
    return store_quad(output, element, output_at + row * stride + x, v);
}

// Stores the tile of row quad y and column quad x. Returns its largest magnitude.
INLINE uint finish_tile(volatile __global uint *status, uint stage, int16 tile, uint y, uint x, GEMM_PARAMETERS) {
    if (4 * y >= rows || 4 * x >= columns) return 0;
    if (epilogue == SUMS) {
        const uint at = output_at + 4 * y * stride + x, left = rows - 4 * y;
        __global int4 *raw = (__global int4 *)output;
        raw[at] = tile.lo.lo;
        if (left > 1) raw[at + stride] = tile.lo.hi;
        if (left > 2) raw[at + 2 * stride] = tile.hi.lo;
        if (left > 3) raw[at + 3 * stride] = tile.hi.hi;
        return 0;
    }

    const float4 bias = bias_at == NONE ? (float4)0 : biases[bias_at + x];
    float16 v = mad(convert_float16(tile) * in_each_column(row_steps(steps, y)),
                    in_each_row(as_float4(weights[scales_at + x])), in_each_row(bias));
    if (rank_words > 0) {
        const int16 low = adapter_sums(first_sums(low_steps, y), low_levels + quad_start(y, rank_words),
                                       up + up_tiles_at + quad_start(x, rank_words), rank_words);
        v = mad(convert_float16(low) * in_each_column(row_steps(low_steps, y)),
                in_each_row(as_float4(up[up_scales_at + x])), v);
    }
    if (epilogue == GELU) {
        // A program's activation takes only what FP16 can hold, fused or not.
        if (stage >> 31)
            report(status, stage, max(max(magnitude(v.lo.lo), magnitude(v.lo.hi)), max(magnitude(v.hi.lo), magnitude(v.hi.hi))), F16);
        v = (float16)(gelu_tanh(v.lo.lo), gelu_tanh(v.lo.hi), gelu_tanh(v.hi.lo), gelu_tanh(v.hi.hi));
    }
    if (gate_at != NONE) {
        float4 gate = gates[gate_at + x];
        if (table_gate_at != NONE) gate += as_float4(weights[table_gate_at + x]);
        v *= in_each_row(gate);
    }

    uint largest = finish_row(v.lo.lo, 4 * y, x, GEMM_ARGUMENTS);
    largest = max(largest, finish_row(v.lo.hi, 4 * y + 1, x, GEMM_ARGUMENTS));
    largest = max(largest, finish_row(v.hi.lo, 4 * y + 2, x, GEMM_ARGUMENTS));
    return max(largest, finish_row(v.hi.hi, 4 * y + 3, x, GEMM_ARGUMENTS));
}
