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

// Byte `at % 4` of each word, with its sign.
INLINE float4 bytes_at(uint4 words, uint4 at) {
    const uint4 up = 24 - at % 4 * 8;
    return convert_float4((int4)(as_int(words.x << up.x) >> 24, as_int(words.y << up.y) >> 24, as_int(words.z << up.z) >> 24,
                                 as_int(words.w << up.w) >> 24));
}

// The tile of INT8 weights that four rows' inputs `at` meet in a quad of columns.
INLINE float16 weights_at(__global const uint4 *restrict quad, uint4 at) {
    const uint16 words = (uint16)(WORDS(quad, at.x / 4), WORDS(quad, at.y / 4), WORDS(quad, at.z / 4), WORDS(quad, at.w / 4));
    const float16 by_column = (float16)(bytes_at(words.s048c, at), bytes_at(words.s159d, at), bytes_at(words.s26ae, at), bytes_at(words.s37bf, at));
    return by_column.s048c159d26ae37bf;
}

// Turns `tiles` tiles of row quad y into floats that lack only the columns' scales. `quads` are their INT8
// columns. Each outlier fetches the weights that it meets, so a row pays only for those that it has.
INLINE void scale_rows(__private float16 *v, __private const int16 *acc, uint tiles, __global const uint4 *restrict row_scales,
                       uint outliers_at, uint most_outliers, uint y, __global const uint4 *restrict weights, __private const uint *quads) {
    EACH(j, tiles) v[j] = convert_float16(acc[j]) * in_each_column(load_scales(row_scales, y));
    __global const uint4 *list = row_scales + outlier_list(outliers_at, most_outliers, y);
    const uint4 counts = most_outliers > 0 ? *list : (uint4)0;
    const uint longest = max(max(counts.x, counts.y), max(counts.z, counts.w));
#pragma unroll 1
    for (uint i = 0; i < longest; ++i) {
        const uint4 at = select((uint4)0, list[1 + 2 * i], i < counts);
        const float4 cut_off = select((float4)0, as_float4(list[2 + 2 * i]), i < counts);
        EACH(j, tiles) v[j] = mad(in_each_column(cut_off), weights_at(weights + quads[j], at), v[j]);
    }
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

INLINE void store_sums(int16 tile, uint y, uint x, GEMM_PARAMETERS) {
    if (4 * y >= rows || 4 * x >= columns) return;
    const uint at = output_at + 4 * y * stride + x, left = rows - 4 * y;
    __global int4 *raw = (__global int4 *)output;
    raw[at] = tile.lo.lo;
    if (left > 1) raw[at + stride] = tile.lo.hi;
    if (left > 2) raw[at + 2 * stride] = tile.hi.lo;
    if (left > 3) raw[at + 3 * stride] = tile.hi.hi;
}

// Stores the tile of row quad y and column quad x, after `scale_rows`. Returns its largest magnitude.
INLINE uint finish_tile(volatile __global uint *status, uint stage, float16 v, uint y, uint x, GEMM_PARAMETERS) {
    if (4 * y >= rows || 4 * x >= columns) return 0;
    const float4 bias = bias_at == NONE ? (float4)0 : biases[bias_at + x];
    v = mad(v, in_each_row(as_float4(weights[scales_at + x])), in_each_row(bias));
    if (rank_words > 0) {
        const uint quad = up_tiles_at + quad_start(x, rank_words);
        const int16 acc = multiply_adapter(initial_acc(low_scales, y), low_panels + quad_start(y, rank_words), up + quad, rank_words);
        float16 low;
        scale_rows(&low, &acc, 1, low_scales, low_outliers_at, most_low_outliers, y, up, &quad);
        v = mad(low, in_each_row(as_float4(up[up_scales_at + x])), v);
    }
    if (epilogue == GELU) {
        // A program's activation takes only what FP16 can hold, fused or not.
        if (is_in_program(stage))
            report(status, stage, max(max(magnitude(v.lo.lo), magnitude(v.lo.hi)), max(magnitude(v.hi.lo), magnitude(v.hi.hi))), F16);
        v = (float16)(gelu_tanh(v.lo.lo), gelu_tanh(v.lo.hi), gelu_tanh(v.hi.lo), gelu_tanh(v.hi.hi));
    }
    if (gate_at != NONE) v *= in_each_row(gates[gate_at + x]);

    uint largest = finish_row(v.lo.lo, 4 * y, x, GEMM_ARGUMENTS);
    largest = max(largest, finish_row(v.lo.hi, 4 * y + 1, x, GEMM_ARGUMENTS));
    largest = max(largest, finish_row(v.hi.lo, 4 * y + 2, x, GEMM_ARGUMENTS));
    return max(largest, finish_row(v.hi.hi, 4 * y + 3, x, GEMM_ARGUMENTS));
}
