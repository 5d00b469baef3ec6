// Attention as three kernels, over a strip of one head's queries at a time: the GEMM leaves integer
// scores as [key][query], `softmax` turns them into weights, and `mix_values` is the PV product.
// Each lane's `Weighed` takes the place of its tile of scores.

INLINE uint tile_at(uint tile, uint block, uint stride) { return (block * BLOCK + 4 * X) * stride + tile * (QUERIES / 4) + Y; }

KERNEL(LANES) softmax(DISPATCH, PROBLEM_PARAMETERS, uint head, uint first_tile, __global int4 *restrict strip,
                      uint strip_stride, __global float4 *restrict block_peaks, SCALE_PARAMETERS) {
    __local float4 peaks[LANES];
    const uint blocks = (keys + BLOCK - 1) / BLOCK, tile = GROUP / blocks, block = GROUP % blocks;
    const Share share = share_of(head, (first_tile + tile) * QUERIES, queries, 0, PROBLEM_ARGUMENTS);
    const float4 units = query_units(query_scales, share, scale);
    strip += tile_at(tile, block, strip_stride);
    const int16 acc = (int16)(strip[0], strip[strip_stride], strip[2 * strip_stride], strip[3 * strip_stride]);
    const float16 scores = scores_of(acc, units, share, block, SCALE_ARGUMENTS, PROBLEM_ARGUMENTS);
    peaks[LANE] = folded_peak(scores);
    barrier(CLK_LOCAL_MEM_FENCE);
    const float4 peak = shared_peak(peaks);
    const Weighed weighed = weigh(scores, peak, units, share, block, SCALE_ARGUMENTS);
    strip[0] = as_int4(weighed.words);
    strip[strip_stride] = as_int4(weighed.total);
    strip[2 * strip_stride] = as_int4(weighed.variance);
    strip[3 * strip_stride] = as_int4(weighed.weight);
    if (X == 0) block_peaks[GROUP * (QUERIES / 4) + Y] = peak;
}

INLINE int4 if_counted(int4 counted, int4 bits) { return counted ? bits : (int4)0; }

KERNEL(LANES) mix_values(DISPATCH, PROBLEM_PARAMETERS, uint head, uint first_tile, __global const int4 *restrict strip,
                         uint strip_stride, __global const float4 *restrict block_peaks, PANELS value_panels, OUTPUT_PARAMETERS) {
    __local uint4 published[LANES], staged_values[VALUE_SLAB];
    __local float4 shared[LANES];
    const uint tile = GROUP / PARTS;
    const Share share = share_of(head, (first_tile + tile) * QUERIES, queries, GROUP % PARTS, PROBLEM_ARGUMENTS);
    Running running;
    start(&running);
    for (uint block = 0; block < share.blocks; ++block) {
        EACH(c, VALUE_SLAB / LANES) staged_values[c * LANES + LANE] = value_panels[value_at(share, block, c * LANES + LANE)];
        __global const int4 *own = strip + tile_at(tile, block, strip_stride);
        const float4 peak = block_peaks[(tile * share.blocks + block) * (QUERIES / 4) + Y];
        const int4 counted = counts(&running, peak);
        const Weighed weighed = {as_uint4(if_counted(counted, own[0])), as_float4(if_counted(counted, own[strip_stride])),
                                 as_float4(if_counted(counted, own[2 * strip_stride])), as_float4(if_counted(counted, own[3 * strip_stride]))};
        const float4 fade = move_to(&running, peak);
        published[LANE] = weighed.words;
        add_sums(&running, fade, weighed);
        barrier(CLK_LOCAL_MEM_FENCE);
        add_pv(&running, fade, published, staged_values, share, 0, block);
        barrier(CLK_LOCAL_MEM_FENCE);
    }
    report(status, stage, finish(&running, shared, share, queries, heads, OUTPUT_ARGUMENTS), element);
}
