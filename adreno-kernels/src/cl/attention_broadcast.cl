// The broadcast arrangement of lanes, with the functions of `attention_tiled.cl`. A lane keeps one query in
// its registers. Wave w of the four takes quads 4w..4w+3 of a block's keys, and of each 16 quads of output
// channels. So all 64 lanes of a wave read the same key or value, which is what Adreno's local memory does fastest.

#define WAVE (LANE / 64)
#define OWN_QUERIES ((uint4)(LANE % 64))
#define FIRST_QUAD (4 * WAVE)
#define QUAD_STEP 1
// What this query's lane in wave w has left in an array indexed by lane.
#define PEER(array, w) ((array) + LANE % 64)[64 * (int)(w)]

INLINE float4 shared_peak(__local const float4 *shared) {
    const float4 peaks = folded_peak((float16)(PEER(shared, 0), PEER(shared, 1), PEER(shared, 2), PEER(shared, 3)));
    return fmax(fmax(peaks.x, peaks.y), fmax(peaks.z, peaks.w));
}

// In the order of the tiled arrangement, which gives its bits.
INLINE float4 shared_sum(__local const float4 *shared) {
    float sum = 0;
    EACH(w, 4) {
        const float4 parts = PEER(shared, w);
        sum = sum + parts.x + parts.y + parts.z + parts.w;
    }
    return sum;
}

#define QUERY_SLAB 0
#define QUERY_STORAGE(name, slab) uint name[HEAD_WORDS]

INLINE void stage_queries(__private uint *query, __global const uint4 *restrict panels, uint first, uint count) {
    const uint row = first + (SPARSE ? min(LANE % 64, count - 1) : LANE % 64);
    __global const uint *own = (__global const uint *)(panels + quad_start(row / 4, HEAD_WORDS)) + row % 4;
    EACH(word, HEAD_WORDS) query[word] = biased(own[4 * WORD_STRIDE * word]).x;
}

// The products take 16 rows' words and one word here. Their other three columns are dead code.
#define COLUMN(product, acc, words, word) product((int16)((acc).xxxx, (acc).yyyy, (acc).zzzz, (acc).wwww), words, word).s048c
#define MULTIPLY(product, acc, staged, word)                                             \
    {                                                                                    \
        const uint4 a = (staged)[0], b = (staged)[1], c = (staged)[2], d = (staged)[3];  \
        (acc).s048c = COLUMN(product, (acc).s048c, a, word);                             \
        (acc).s159d = COLUMN(product, (acc).s159d, b, word);                             \
        (acc).s26ae = COLUMN(product, (acc).s26ae, c, word);                             \
        (acc).s37bf = COLUMN(product, (acc).s37bf, d, word);                             \
    }

INLINE int16 multiply_keys(int16 acc, __local const uint4 *keys, uint first, __private const uint *query) {
    keys += first + quad_start(4 * WAVE, HEAD_WORDS);
#pragma unroll DEPTH_UNROLL
    for (int word = 0; word < HEAD_WORDS; ++word) MULTIPLY(signed_product, acc, &WORDS(keys, word), query[word])
    return acc;
}

INLINE void multiply_values(__private int16 *acc, __local const uint4 *values, uint first, uint stride, __local const uint4 *words,
                            __global const uint *index, uint block) {
    values += first + WAVE / 2 * stride + WAVE % 2 * 4;
#pragma unroll DEPTH_UNROLL
    for (int w = 0; w < 4; ++w) {
        uint4 p = PEER(words, w);
#pragma unroll DEPTH_UNROLL
        for (int word = 4 * w; word < 4 * w + 4; ++word, p = p.yzwx)
            EACH(tile, PV_QUADS) MULTIPLY(unsigned_product, acc[tile], &WORDS(values + 2 * tile * stride, word), p.x)
    }
}
