// output = epilogue((row scale * panels + outliers) . tiles * column scale + bias + adapter), from a tile's
// accumulators. Offsets into matrices and vectors count 16 bytes; those into tensors count quads.

#define STORE 0
#define GELU 1
#define ADD 2
#define SUMS 3

#define GEMM_PARAMETERS                                                                                         \
    __global const uint4 *restrict row_scales, uint outliers_at, uint most_outliers, uint first_row, uint rows, \
        uint columns, uint words, __global const uint4 *restrict weights, uint tiles_at, uint scales_at,        \
        __global const float4 *restrict biases, uint bias_at, __global const uint4 *restrict low_panels,        \
        __global const uint4 *restrict low_scales, uint low_outliers_at, uint most_low_outliers,                \
        __global const uint4 *restrict up, uint rank_words, uint up_tiles_at, uint up_scales_at,                \
        __global const float4 *restrict gates, uint gate_at, uint epilogue, __global const void *residual,      \
        uint residual_element, uint residual_at, uint residual_stride, __global void *output, uint element,     \
        uint output_at, uint stride
#define GEMM_ARGUMENTS                                                                                             \
    row_scales, outliers_at, most_outliers, first_row, rows, columns, words, weights, tiles_at, scales_at, biases, \
        bias_at, low_panels, low_scales, low_outliers_at, most_low_outliers, up, rank_words, up_tiles_at,          \
        up_scales_at, gates, gate_at, epilogue, residual, residual_element, residual_at, residual_stride, output,  \
        element, output_at, stride

// The INT8 weights that input `column` meets in a quad of columns. Each is moved to the top of its word, so
// that the shift back extends its sign.
INLINE float4 weights_of(__global const uint4 *restrict quad, uint column) {
    const int4 top = as_int4(WORDS(quad, column / 4) * (0x1000000u >> column % 4 * 8));
    return convert_float4((int4)(top.x >> 24, top.y >> 24, top.z >> 24, top.w >> 24));
}

// Row quad y times a quad of INT8 columns, from the accumulators of what the panels hold. Each outlier then
// fetches its own weights, so a row pays only for those that it has.
INLINE float16 scaled_sums(int16 acc, __global const uint4 *restrict row_scales, uint outliers_at, uint most_outliers,
                           uint y, __global const uint4 *restrict quad) {
    float16 v = convert_float16(acc) * in_each_column(load_scales(row_scales, y));
    __global const uint4 *list = row_scales + outlier_list(outliers_at, most_outliers, y);
    const uint4 counts = most_outliers > 0 ? *list : (uint4)0;
    const uint longest = max(max(counts.x, counts.y), max(counts.z, counts.w));
#pragma unroll 1
    for (uint i = 0; i < longest; ++i) {
        const uint4 at = select((uint4)0, list[1 + 2 * i], i < counts);
        const float4 cut_off = select((float4)0, as_float4(list[2 + 2 * i]), i < counts);
        const float16 met = (float16)(weights_of(quad, at.x), weights_of(quad, at.y), weights_of(quad, at.z), weights_of(quad, at.w));
        v = mad(in_each_column(cut_off), met, v);
    }
    return v;
}

// One tile of (x down) up. The rank is shallow, so its words come straight from the cache.
INLINE int16 multiply_adapter(int16 acc, __global const uint4 *restrict low, __global const uint4 *restrict up,
                          uint words) {
#pragma unroll SHALLOW_UNROLL
    for (int word = 0; word < (int)words; ++word)
        acc = signed_product(acc, WORDS(low, word), biased(WORDS(up, word)));
    return acc;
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
    float16 v = mad(scaled_sums(tile, row_scales, outliers_at, most_outliers, y, weights + tiles_at + quad_start(x, words)),
                    in_each_row(as_float4(weights[scales_at + x])), in_each_row(bias));
    if (rank_words > 0) {
        __global const uint4 *quad = up + up_tiles_at + quad_start(x, rank_words);
        const int16 low = multiply_adapter(initial_acc(low_scales, y), low_panels + quad_start(y, rank_words), quad, rank_words);
        v = mad(scaled_sums(low, low_scales, low_outliers_at, most_low_outliers, y, quad),
                in_each_row(as_float4(up[up_scales_at + x])), v);
    }
    if (epilogue == GELU) {
        // A program's activation takes only what FP16 can hold, fused or not.
        if (stage >> 31)
            report(status, stage, max(max(magnitude(v.lo.lo), magnitude(v.lo.hi)), max(magnitude(v.hi.lo), magnitude(v.hi.hi))), F16);
        v = (float16)(gelu_tanh(v.lo.lo), gelu_tanh(v.lo.hi), gelu_tanh(v.hi.lo), gelu_tanh(v.hi.hi));
    }
    if (gate_at != NONE) v *= in_each_row(gates[gate_at + x]);

    uint largest = finish_row(v.lo.lo, 4 * y, x, GEMM_ARGUMENTS);
    largest = max(largest, finish_row(v.lo.hi, 4 * y + 1, x, GEMM_ARGUMENTS));
    largest = max(largest, finish_row(v.hi.lo, 4 * y + 2, x, GEMM_ARGUMENTS));
    return max(largest, finish_row(v.hi.hi, 4 * y + 3, x, GEMM_ARGUMENTS));
}
