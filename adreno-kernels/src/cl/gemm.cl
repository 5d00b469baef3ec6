// output = epilogue(steps * (levels . tiles) * scales + bias + adapter), with the tiles read in place.
// Offsets into `weights` and `modulation` count 16 bytes; those into `output` count quads.

#define STORE 0
#define GELU 1
#define ADD 2
#define SUMS 3

INLINE float16 gelu(float16 x) {
    // x * sigmoid(2 u) is the tanh form; the cap keeps the power finite.
    const float16 power = x * mad(x * x, -0.10294324f, -2.3022082f);
    return x * native_recip(1.0f + tile_powers(fmin(power, 60.0f)));
}

// One tile of (x down) up. The rank is shallow, so its words come straight from the cache.
INLINE int16 adapter_sums(int16 sums, __global const uint4 *restrict low, __global const uint4 *restrict up,
                          uint words) {
#pragma unroll SHALLOW_UNROLL
    for (int word = 0; word < (int)words; ++word)
        sums = signed_product(sums, WORDS(low, word), biased(WORDS(up, word)));
    return sums;
}

INLINE bool finish_row(__global void *output, uint element, uint quad, uint epilogue, float4 v) {
    if (epilogue == ADD) v += load_quad(output, element, quad);
    return store_quad(output, element, quad, v);
}

KERNEL(LANES) gemm(DISPATCH, uint rows, uint columns, uint words,
                   __global const uint4 *restrict levels, __global const uint4 *restrict steps, uint first_row,
                   __global const uint4 *restrict weights, uint tiles_at, uint scales_at, uint bias_at,
                   __global const uint4 *restrict low_levels, __global const uint4 *restrict low_steps,
                   uint rank_words, uint up_tiles_at, uint up_scales_at,
                   __global const float4 *restrict modulation, uint table_gate_at, uint pass_gate_at,
                   uint epilogue, __global void *output, uint element, uint output_at, uint stride) {
    __local uint4 staging[STAGING];
    Span down, across;
    place_group(GROUP, rows, columns, &down, &across);
    levels += first_row / 4 * words;
    steps += first_row / 2;

    int16 sums[ROW_QUADS * COLUMN_QUADS];
    EACH(i, ROW_QUADS) EACH(j, COLUMN_QUADS)
        sums[i * COLUMN_QUADS + j] = first_sums(steps, quad_in(down, row_offset(i)));
    multiply(sums, staging, levels, down, weights + tiles_at, across, words);

    bool finite = true;
    EACH(i, ROW_QUADS) EACH(j, COLUMN_QUADS) {
        const uint y = down.first_quad + row_offset(i), x = across.first_quad + column_offset(j);
        if (4 * y >= rows || 4 * x >= columns) continue;
        const uint at = output_at + 4 * y * stride + x, left = rows - 4 * y;
        const int16 tile = sums[i * COLUMN_QUADS + j];
        if (epilogue == SUMS) {
            __global int4 *raw = (__global int4 *)output;
            raw[at] = tile.lo.lo;
            if (left > 1) raw[at + stride] = tile.lo.hi;
            if (left > 2) raw[at + 2 * stride] = tile.hi.lo;
            if (left > 3) raw[at + 3 * stride] = tile.hi.hi;
            continue;
        }

        const float4 bias = bias_at == NONE ? (float4)0 : as_float4(weights[bias_at + x]);
        float16 v = mad(convert_float16(tile) * in_each_column(row_steps(steps, y)),
                        in_each_row(as_float4(weights[scales_at + x])), in_each_row(bias));
        if (rank_words > 0) {
            const int16 low = adapter_sums(first_sums(low_steps, y), low_levels + quad_start(y, rank_words),
                                           weights + up_tiles_at + quad_start(x, rank_words), rank_words);
            v = mad(convert_float16(low) * in_each_column(row_steps(low_steps, y)),
                    in_each_row(as_float4(weights[up_scales_at + x])), v);
        }
        if (epilogue == GELU) v = gelu(v);
        if (table_gate_at != NONE) v *= in_each_row(as_float4(weights[table_gate_at + x]) + modulation[pass_gate_at + x]);

        finite &= finish_row(output, element, at, epilogue, v.lo.lo);
        if (left > 1) finite &= finish_row(output, element, at + stride, epilogue, v.lo.hi);
        if (left > 2) finite &= finish_row(output, element, at + 2 * stride, epilogue, v.hi.lo);
        if (left > 3) finite &= finish_row(output, element, at + 3 * stride, epilogue, v.hi.hi);
    }
    if (!finite) atomic_min(status, stage);
}
