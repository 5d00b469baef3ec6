// Attention as three kernels, over a strip of one head's queries at a time: the GEMM leaves integer
// scores as [key][query], `softmax` turns them into probabilities, and `multiply_values` is the PV product.
// Both kernels here index a strip's probabilities by [tile][block], and within that by lane.

KERNEL(LANES) softmax(DISPATCH, SIZE_PARAMETERS, uint head, uint first_tile, __global const int4 *restrict acc,
                      uint stride, SCORE_PARAMETERS, __global uint4 *restrict words, __global float4 *restrict block_peaks) {
    __local float4 peaks[LANES];
    const uint blocks = (keys + BLOCK - 1) / BLOCK, tile = GROUP / blocks, block = GROUP % blocks;
    const Share share = share_of(queries, keys, heads, kv_heads, head, first_tile + tile, 0);
    const uint at = (block * BLOCK + 4 * X) * stride + tile * (QUERIES / 4) + Y;
    const int16 own = (int16)(acc[at], acc[at + stride], acc[at + 2 * stride], acc[at + 3 * stride]);
    const float16 scores = scores_of(own, share, block, SCORE_ARGUMENTS);
    peaks[LANE] = lane_peak(scores);
    barrier(CLK_LOCAL_MEM_FENCE);
    const float4 peak = block_peak(peaks);
    words[GROUP * LANES + LANE] = probability_words(scores, peak);
    if (X == 0) block_peaks[GROUP * (QUERIES / 4) + Y] = peak;
}

KERNEL(LANES) multiply_values(DISPATCH, SIZE_PARAMETERS, uint head, uint first_tile, __global const uint4 *restrict words,
                         __global const float4 *restrict block_peaks, __global const uint4 *restrict values,
                         OUTPUT_PARAMETERS) {
    __local uint4 published[LANES], staged_values[VALUE_SLAB];
    __local float4 totals[LANES];
    const uint tile = GROUP / PARTS;
    const Share share = share_of(queries, keys, heads, kv_heads, head, first_tile + tile, GROUP % PARTS);
    Running running;
    start(&running);
    for (uint block = 0; block < share.blocks; ++block) {
        const uint at = tile * share.blocks + block;
        EACH(c, VALUE_SLAB / LANES) staged_values[c * LANES + LANE] = values[value_index(share, block, c * LANES + LANE)];
        const uint4 own = words[at * LANES + LANE];
        published[LANE] = own;
        const float4 weight = weigh(&running, block_peaks[at * (QUERIES / 4) + Y], own);
        barrier(CLK_LOCAL_MEM_FENCE);
        add_pv(&running, weight, published, staged_values, share, block);
        barrier(CLK_LOCAL_MEM_FENCE);
    }
    report(status, stage, finish(&running, totals, share, OUTPUT_ARGUMENTS), element);
}
