// The tiled arrangement of lanes. Sixteen share quad y of the queries, and lane x of them takes quad x of a
// block's keys, and the output's channel quads x, x + 16 and so on.

#define X lane_x(16)
#define Y lane_y(16)
// The query of each column of this lane's tiles. The first column's quad of keys or channels, and the step to the next's.
#define OWN_QUERIES (4 * Y + (uint4)(0, 1, 2, 3))
#define FIRST_QUAD X
#define QUAD_STEP 0
// What lane x of this lane's sixteen has left in an array indexed by lane.
#define PEER(array, x) ((array) + (LANE / 32 * 32 + LANE % 2))[2 * (int)(x)]

// The greatest and the sum of what all lanes have left for each column's query.
INLINE float4 shared_peak(__local const float4 *shared) {
    float4 peak = PEER(shared, 0);
    EACH(x, 15) peak = fmax(peak, PEER(shared, x + 1));
    return peak;
}

INLINE float4 shared_sum(__local const float4 *shared) {
    float4 sum = 0;
    EACH(x, 16) sum += PEER(shared, x);
    return sum;
}

#ifdef HEAD_WORDS
#define QUERY_SLAB (QUERIES / 4 * HEAD_WORDS)
#define QUERY_STORAGE(name, slab) __local uint4 *name = slab

// The queries are `count` rows from `first` on. Only sparse ones may start within a panel.
INLINE void stage_queries(__local uint4 *staged, __global const uint4 *restrict panels, uint first, uint count) {
#if SPARSE
    const uint quad = LANE % (QUERIES / 4);
    const uint4 rows = first + min(4 * quad + (uint4)(0, 1, 2, 3), (uint4)(count - 1));
    EACH(c, HEAD_WORDS / 16) {
        const uint word = 16 * c + LANE / (QUERIES / 4);
#define OF_ROW(row) ((__global const uint *)&WORDS(panels + quad_start(row / 4, HEAD_WORDS), word))[row % 4]
        WORDS(staged + quad_start(quad, HEAD_WORDS), word) = biased((uint4)(OF_ROW(rows.x), OF_ROW(rows.y), OF_ROW(rows.z), OF_ROW(rows.w)));
    }
#else
    panels += first / 4 * HEAD_WORDS;
    EACH(c, QUERY_SLAB / LANES) staged[c * LANES + LANE] = biased(panels[c * LANES + LANE]);
#endif
}

// The block's keys start at `first`.
INLINE int16 multiply_keys(int16 acc, OPERAND keys, uint first, __local const uint4 *queries) {
    first += quad_start(X, HEAD_WORDS);
    queries += quad_start(Y, HEAD_WORDS);
#pragma unroll DEPTH_UNROLL
    for (int word = 0; word < HEAD_WORDS; ++word) {
        const uint4 k = PANEL_WORDS(keys, first, word), q = WORDS(queries, word);
        acc = signed_product(acc, k, q);
    }
    return acc;
}

// Adds the block's values times its probabilities to PV_QUADS tiles. The values start at `first`, and their
// panels are `stride` apart.
INLINE void multiply_values(__private int16 *acc, OPERAND values, uint first, uint stride, __local const uint4 *words,
                            __global const uint *index, uint block) {
    first += X / 8 * stride + X % 8;
#pragma unroll PV_UNROLL
    for (int word = 0; word < 16; ++word) {
        const uint4 p = PEER(words, word);
        uint4 v[PV_QUADS];
        EACH(c, PV_QUADS) v[c] = PANEL_WORDS(values, first + 2 * c * stride, VALUE_WORD(word));
        EACH(c, PV_QUADS) acc[c] = unsigned_product(acc[c], v[c], p);
    }
}
#endif
