// Attention as three kernels, over a strip of one head's queries at a time: the GEMM leaves integer
// scores as [key][query], `softmax` turns them into probabilities, and `mix_values` is the second GEMM.
// Both kernels here index a strip's probabilities by [tile][block], and within that by lane.

KERNEL(LANES) softmax(DISPATCH, SIZE_PARAMETERS, uint head, uint first_tile, __global const int4 *restrict sums,
                      uint stride, SCORE_PARAMETERS, __global uint4 *restrict words, __global float4 *restrict block_peaks) {
    __local float4 peaks[QUERY_QUADS * LANES];
    const uint blocks = (keys + BLOCK - 1) / BLOCK, tile = GROUP / blocks, block = GROUP % blocks;
    const Share share = share_of(queries, keys, heads, kv_heads, head, first_tile + tile, 0);
    float16 scores[QUERY_QUADS];
    EACH(i, QUERY_QUADS) {
        const uint at = (block * BLOCK + 4 * X) * stride + tile * (QUERIES / 4) + query_offset(i);
        const int16 own = (int16)(sums[at], sums[at + stride], sums[at + 2 * stride], sums[at + 3 * stride]);
        scores[i] = scores_of(own, share, i, block, SCORE_ARGUMENTS);
        peaks[i * LANES + LANE] = lane_peak(scores[i]);
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    EACH(i, QUERY_QUADS) {
        const float4 peak = block_peak(peaks + i * LANES);
        words[(GROUP * QUERY_QUADS + i) * LANES + LANE] = probability_words(scores[i], peak);
        if (X == 0) block_peaks[GROUP * (QUERIES / 4) + query_offset(i)] = peak;
    }
}

KERNEL(LANES) mix_values(DISPATCH, SIZE_PARAMETERS, uint head, uint first_tile, __global const uint4 *restrict words,
                         __global const float4 *restrict block_peaks, __global const uint4 *restrict values,
                         OUTPUT_PARAMETERS) {
    __local uint4 published[QUERY_QUADS * LANES], staged_values[VALUE_SLAB];
    __local float4 totals[QUERY_QUADS * LANES];
    const uint tile = GROUP / PARTS;
    const Share share = share_of(queries, keys, heads, kv_heads, head, first_tile + tile, GROUP % PARTS);
    Running running[QUERY_QUADS];
    EACH(i, QUERY_QUADS) start(running + i);
    for (uint block = 0; block < share.blocks; ++block) {
        const uint at = tile * share.blocks + block;
        float4 weights[QUERY_QUADS];
        EACH(c, VALUE_SLAB / LANES) staged_values[c * LANES + LANE] = values[value_index(share, block, c * LANES + LANE)];
        EACH(i, QUERY_QUADS) {
            const uint4 own = words[(at * QUERY_QUADS + i) * LANES + LANE];
            published[i * LANES + LANE] = own;
            weights[i] = weigh(running + i, block_peaks[at * (QUERIES / 4) + query_offset(i)], own);
        }
        barrier(CLK_LOCAL_MEM_FENCE);
        mix_block(running, weights, published, staged_values, share, block);
        barrier(CLK_LOCAL_MEM_FENCE);
    }
    if (!finish(running, totals, share, OUTPUT_ARGUMENTS)) atomic_min(status, stage);
}
