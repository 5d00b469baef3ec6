// Attention in one kernel, with no score ever in global memory: a work-group keeps its queries, and streams
// the keys and values past them. `softmax.cl` has the arithmetic.
//
// A lane scores only some keys of a block, but needs its queries' peak and weights over all 64. The lanes
// publish them in local memory, which takes two barriers a block:
//
//   stage the queries and the first keys
//   for each block of 64 keys:
//       1. scores = keys . queries; publish each lane's peaks;                    barrier
//       2. fetch the next keys and these values; publish the weights;
//          stage what was fetched;                                                barrier
//       3. output = fade * output + values . weights
//
// Without STAGED each lane reads its keys and values through the cache. With SPARSE the blocks are those of
// an index: see `attention_lists.cl`.

#define KEY_SLAB (BLOCK / 4 * HEAD_WORDS)

// A lane stages keys from `fetched_keys` on to KEY_PLACE on, in steps of KEY_STEP, and values from `fetched_values`.
// Of a gathered block, it takes one quad's keys and one quad's values.
#if SPARSE
#define KEY_PLACE (quad_start(LANE % 16, HEAD_WORDS) + LANE / 16 * WORD_STRIDE)
#define KEY_STEP (LANES / 16 * WORD_STRIDE)
INLINE uint fetched_keys(__global const uint *index, uint block) {
    return quad_start(quad_of(entry_of(index, block, LANE % 16)), HEAD_WORDS) + LANE / 16 * WORD_STRIDE;
}
INLINE uint fetched_values(Share share, __global const uint *index, uint block, uint c) {
    const uint word = LANE / WORD_STRIDE % 16;
    return value_at(share, 0, c * LANES + LANE - word * WORD_STRIDE) + quad_of(entry_of(index, block, word)) * WORD_STRIDE;
}
#else
#define KEY_PLACE LANE
#define KEY_STEP LANES
INLINE uint fetched_keys(__global const uint *index, uint block) { return block * KEY_SLAB + LANE; }
INLINE uint fetched_values(Share share, __global const uint *index, uint block, uint c) { return value_at(share, block, c * LANES + LANE); }
#endif

KERNEL(LANES) attend(DISPATCH, PROBLEM_PARAMETERS,
#if SPARSE
                     SPARSE_PARAMETERS,
#endif
                     __global const uint4 *restrict query_panels, PANELS key_panels, PANELS value_panels, SCALE_PARAMETERS,
                     OUTPUT_PARAMETERS) {
    __local uint4 memory[2 * LANES + QUERY_SLAB + STAGED * (KEY_SLAB + VALUE_SLAB)];
    __local float4 *peaks = (__local float4 *)memory;
    __local uint4 *published = memory + anchored(LANES);
    QUERY_STORAGE(staged_queries, memory + anchored(2 * LANES));

    // Groups that run together belong to one head, and share its keys and values in the cache.
#if SPARSE
    const Span span = span_of(GROUPS, queries, QUERIES, first_tile + GROUP / PARTS % tiles);
    const Share share = share_of(GROUP / PARTS / tiles, span.first, span.end, GROUP % PARTS, PROBLEM_ARGUMENTS);
    __global const uint *index = INDEX_OF(share.head, span);
    const uint blocks = *index;
#else
    const uint tiles = (queries + QUERIES - 1) / QUERIES;
    uint tile = GROUP / PARTS % tiles;
    // Short and long rows alternate, so that every slice of the dispatch costs the same.
    if (CAUSAL) tile = tile % 2 == 0 ? tile / 2 : tiles - 1 - tile / 2;
    const Share share = share_of(GROUP / PARTS / tiles, tile * QUERIES, queries, GROUP % PARTS, PROBLEM_ARGUMENTS);
    __global const uint *index = 0;
    const uint visible = CAUSAL ? keys_before(share.first_query + QUERIES - 1, queries, keys) : keys;
    const uint blocks = (visible + BLOCK - 1) / BLOCK;
#endif
    const uint first_key = share.key_base / 4 * HEAD_WORDS, count = share.end_query - share.first_query;
    const bool has_queries = !SPARSE || OWN_QUERIES.x < count;

    stage_queries(staged_queries, query_panels, share.query_base, count);
#if STAGED
    __local uint4 *staged_keys = memory + anchored(2 * LANES + QUERY_SLAB);
    __local uint4 *staged_values = memory + anchored(2 * LANES + QUERY_SLAB + KEY_SLAB);
    EACH(c, KEY_SLAB / LANES) staged_keys[c * KEY_STEP + KEY_PLACE] = key_panels[first_key + c * KEY_STEP + fetched_keys(index, 0)];
#endif
    const float4 units = query_units(query_scales, share, scale);
    Running running;
    start(&running);
    barrier(CLK_LOCAL_MEM_FENCE);

    for (uint block = 0; block < blocks; ++block) {
        // 1. Scores.
        const Keys own = keys_of(index, block);
#if STAGED
        const uint next_keys_at = first_key + fetched_keys(index, min(block + 1, blocks - 1));
#endif
        float16 scores = 0;
        if (has_queries) {
            const uint4 quads = share.key_base / 4 + quads_of(own);
            int16 acc = initial_acc(key_scales, quads.x);
            acc.s159d = initial_acc(key_scales, quads.y).s159d;
            acc.s26ae = initial_acc(key_scales, quads.z).s26ae;
            acc.s37bf = initial_acc(key_scales, quads.w).s37bf;
#if STAGED
            acc = multiply_keys(acc, staged_keys, 0, staged_queries);
#elif SPARSE
            acc = multiply_keys(acc, key_panels, quad_start(quads.x, HEAD_WORDS) - quad_start(X, HEAD_WORDS), staged_queries);
#else
            acc = multiply_keys(acc, key_panels, first_key + block * KEY_SLAB, staged_queries);
#endif
            scores = scores_of(acc, units, share, own, SCALE_ARGUMENTS, PROBLEM_ARGUMENTS);
            peaks[LANE] = folded_peak(scores);
        }
        barrier(CLK_LOCAL_MEM_FENCE);

        // 2. Weights. The fetches come first, so that the arithmetic hides their latency.
#if STAGED
        uint4 next_keys[KEY_SLAB / LANES], next_values[VALUE_SLAB / LANES];
        __global const uint4 *next = key_panels + next_keys_at;
        EACH(c, KEY_SLAB / LANES) next_keys[c] = next[(int)c * KEY_STEP];
        EACH(c, VALUE_SLAB / LANES) next_values[c] = value_panels[fetched_values(share, index, block, c)];
#endif
        float4 fade = 0;
        if (has_queries) {
            const float4 peak = shared_peak(peaks), reference = counts(&running, peak) ? peak : (float4)-HIDDEN;
            fade = move_to(&running, peak);
            const Weighed weighed = weigh(scores, reference, units, share, own, SCALE_ARGUMENTS);
            published[LANE] = weighed.words;
            add_sums(&running, fade, weighed);
        }
#if STAGED
        EACH(c, VALUE_SLAB / LANES) staged_values[c * LANES + LANE] = next_values[c];
        EACH(c, KEY_SLAB / LANES) staged_keys[c * KEY_STEP + KEY_PLACE] = next_keys[c];
#endif
        barrier(CLK_LOCAL_MEM_FENCE);

        // 3. The PV product.
#if STAGED
        if (has_queries) add_pv(&running, fade, published, staged_values, share, index, block);
#else
        if (has_queries) add_pv(&running, fade, published, value_panels, share, index, block);
#endif
    }
    report(status, stage, finish(&running, peaks, share, queries, heads, OUTPUT_ARGUMENTS), element);
}
