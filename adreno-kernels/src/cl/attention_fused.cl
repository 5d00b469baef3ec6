// Attention in one kernel, with no score ever in global memory: a work-group keeps its queries in local
// memory and streams the keys and values past them. `softmax.cl` has the arithmetic.
//
// The sixteen lanes of a quad of queries each score 4 keys of a block, but each needs the peak and the
// probabilities of all 64. They publish them in local memory, which takes two barriers a block:
//
//   stage the queries and the first keys
//   for each block of 64 keys:
//       1. scores = keys . queries; publish each lane's peaks;                    barrier
//       2. fetch the next keys and these values; publish the probabilities;
//          stage what was fetched;                                                barrier
//       3. output += weight * (values . probabilities)
//
// With FLOAT_VALUES the probabilities stay FP32 and the values are read as they were given.

#define QUERY_SLAB (QUERIES / 4 * HEAD_WORDS)
#define KEY_SLAB (BLOCK / 4 * HEAD_WORDS)

#if STAGED
#define KEY_SPACE __local
#else
#define KEY_SPACE __global
#endif

INLINE int16 multiply_keys(int16 acc, KEY_SPACE const uint4 *block, __local const uint4 *queries) {
    block += quad_start(X, HEAD_WORDS);
    queries += quad_start(Y, HEAD_WORDS);
#pragma unroll DEPTH_UNROLL
    for (int word = 0; word < HEAD_WORDS; ++word) {
        const uint4 k = WORDS(block, word), q = WORDS(queries, word);
        acc = signed_product(acc, k, q);
    }
    return acc;
}

#ifdef FLOAT_VALUES
INLINE void publish_floats(__private Running *running, __local float4 *published, float16 scores, float4 peak) {
    raise_peak(running, peak);
    const float16 p = tile_powers(scores - in_each_row(running->peak));
    running->total += (p.lo.lo + p.lo.hi) + (p.hi.lo + p.hi.hi);
    published[LANE] = p.lo.lo;
    published[LANES + LANE] = p.lo.hi;
    published[2 * LANES + LANE] = p.hi.lo;
    published[3 * LANES + LANE] = p.hi.hi;
}

INLINE void fetch_floats(__private float4 *v, __global const void *restrict values, uint at) {
    EACH(c, CHANNEL_QUADS) v[c] = load_quad(values, FLOAT_VALUES, at + 16 * c);
}

INLINE void add_float_pv(__private Running *running, __local const float4 *published, __global const void *restrict values,
                       uint values_at, uint values_stride, Share share, uint block) {
    values_at += share.kv_head * HEAD_WORDS + channel_quad(share, X);
    // A short context ends long before its block does.
    const int quads = min(BLOCK / 4, (int)(share.keys + 3) / 4 - (int)block * (BLOCK / 4));
    const uint last = values_at + (share.keys - 1) * values_stride;
    uint at = values_at + block * BLOCK * values_stride;
    // Each key's values are fetched four keys ahead of their use.
    float4 v[4][CHANNEL_QUADS];
    EACH(key, 4) fetch_floats(v[key], values, min(at + key * values_stride, last));
#pragma unroll 1
    for (int quad = 0; quad < quads; ++quad) {
        at += 4 * values_stride;
        EACH(key, 4) {
            const float4 p = PEER(published + key * LANES, quad);
            EACH(c, CHANNEL_QUADS) running->output[c] = mad(in_each_column(v[key][c]), in_each_row(p), running->output[c]);
            fetch_floats(v[key], values, min(at + key * values_stride, last));
        }
    }
}
#endif

KERNEL(LANES) attend(DISPATCH, SIZE_PARAMETERS, __global const uint4 *restrict query_panels,
                     __global const uint4 *restrict key_panels, SCORE_PARAMETERS,
                     __global const uint4 *restrict values, uint values_at, uint values_stride, OUTPUT_PARAMETERS) {
    __local uint4 staged_queries[QUERY_SLAB];
    __local float4 peaks[LANES];
#ifdef FLOAT_VALUES
    __local float4 published[4 * LANES];
#else
    __local uint4 published[LANES];
#endif
#if STAGED
    __local uint4 staged_keys[KEY_SLAB];
#endif
#if STAGED && !defined(FLOAT_VALUES)
    __local uint4 staged_values[VALUE_SLAB];
#endif

    // Groups that run together belong to one head, and share its keys and values in the cache.
    const uint tiles = (queries + QUERIES - 1) / QUERIES;
    uint tile = GROUP / PARTS % tiles;
#if CAUSAL
    // Short and long rows alternate, so that every slice of the dispatch costs the same.
    tile = tile % 2 == 0 ? tile / 2 : tiles - 1 - tile / 2;
#endif
    const Share share = share_of(queries, keys, heads, kv_heads, GROUP / PARTS / tiles, tile, GROUP % PARTS);
    const uint visible = CAUSAL ? min(keys, sub_sat(share.first_query + QUERIES + keys, queries)) : keys;
    const uint blocks = (visible + BLOCK - 1) / BLOCK;

    query_panels += (share.query_base + share.first_query / 4) * HEAD_WORDS;
    key_panels += share.key_base * HEAD_WORDS;
    EACH(c, QUERY_SLAB / LANES) staged_queries[c * LANES + LANE] = biased(query_panels[c * LANES + LANE]);
#if STAGED
    EACH(c, KEY_SLAB / LANES) staged_keys[c * LANES + LANE] = key_panels[c * LANES + LANE];
#endif
    Running running;
    start(&running);
    barrier(CLK_LOCAL_MEM_FENCE);

    for (uint block = 0; block < blocks; ++block) {
        // 1. Scores.
        int16 acc = initial_acc(key_scales, share.key_base + block * (BLOCK / 4) + X);
#if STAGED
        acc = multiply_keys(acc, staged_keys, staged_queries);
#else
        acc = multiply_keys(acc, key_panels + block * KEY_SLAB, staged_queries);
#endif
        const float16 scores = scores_of(acc, share, block, SCORE_ARGUMENTS);
        peaks[LANE] = lane_peak(scores);
        barrier(CLK_LOCAL_MEM_FENCE);

        // 2. Probabilities. The fetches come first, so that the arithmetic hides their latency.
#if STAGED
        uint4 next_keys[KEY_SLAB / LANES];
        EACH(c, KEY_SLAB / LANES) next_keys[c] = key_panels[min(block + 1, blocks - 1) * KEY_SLAB + c * LANES + LANE];
#endif
#ifdef FLOAT_VALUES
        publish_floats(&running, published, scores, block_peak(peaks));
#else
#if STAGED
        uint4 next_values[VALUE_SLAB / LANES];
        EACH(c, VALUE_SLAB / LANES) next_values[c] = values[value_index(share, block, c * LANES + LANE)];
#endif
        const float4 peak = block_peak(peaks);
        const uint4 words = probability_words(scores, peak);
        published[LANE] = words;
        const float4 weight = weigh(&running, peak, words);
#if STAGED
        EACH(c, VALUE_SLAB / LANES) staged_values[c * LANES + LANE] = next_values[c];
#endif
#endif
#if STAGED
        EACH(c, KEY_SLAB / LANES) staged_keys[c * LANES + LANE] = next_keys[c];
#endif
        barrier(CLK_LOCAL_MEM_FENCE);

        // 3. The PV product.
#ifdef FLOAT_VALUES
        add_float_pv(&running, published, values, values_at, values_stride, share, block);
#elif STAGED
        add_pv(&running, weight, published, staged_values, share, block);
#else
        add_pv(&running, weight, published, values, share, block);
#endif
    }
    report(status, stage, finish(&running, peaks, share, OUTPUT_ARGUMENTS), element);
}
