// Online softmax and the PV product, which the fused and the split kernels share, and so round alike.
//
// Keys come in blocks of 64. Each query keeps the peak of its scores so far, and the total of its
// probabilities and its output, both relative to that peak. A block goes through these stages:
//
//   scores_of           the INT8 dot products, times both scales, with the masks
//   block_peak          each query's largest score in the block
//   probability_words   p = round(255 * 2^(score - block's peak)), as bytes for dp4a
//   weigh               raises the running peak; weight = 2^(block's peak - running peak)
//   add_pv              output += weight * (values . p), with the dot products exact in INT32
//   finish              after the last block: output / total, with the values' scale and zero point
//
// The bytes are relative to their own block's peak and the weight is FP32, so a long flat tail beside
// a dominant key keeps its mass.
//
// A work-group takes QUERIES queries and 64 * CHANNEL_QUADS output channels. Sixteen lanes share quad y
// of the queries: lane x scores keys 4x..4x+3 of a block, and owns the output's channel quads x, x + 16
// and so on. In a tile, each row is a key or a channel and each column a query.

#define BLOCK 64
#define HEAD_WORDS (HEAD_DIM / 4)
#define PARTS (HEAD_DIM / (64 * CHANNEL_QUADS))
#define LANES (4 * QUERIES)
#define X lane_x(16)
#define Y lane_y(16)
// What lane x of this lane's sixteen has left in an array indexed by lane.
#define PEER(array, x) ((array) + (LANE / 32 * 32 + LANE % 2))[2 * (int)(x)]
// The uint4 that hold one block of a group's values.
#define VALUE_SLAB (256 * CHANNEL_QUADS)

// What the score of a query and a key depends on, besides their INT8 values. `last_key_bonus` is log2
// of the number of keys that the last one stands for.
#define SCORE_PARAMETERS                                                                                 \
    __global const uint4 *restrict query_scales, __global const uint4 *restrict key_scales, float scale, \
        float last_key_bonus, __global const void *restrict mask, uint mask_element, uint mask_at,       \
        uint mask_query, uint mask_head, uint mask_key, float mask_hides
#define SCORE_ARGUMENTS \
    query_scales, key_scales, scale, last_key_bonus, mask, mask_element, mask_at, mask_query, mask_head, mask_key, mask_hides
#define SIZE_PARAMETERS uint queries, uint keys, uint heads, uint kv_heads
#define OUTPUT_PARAMETERS \
    __global const float4 *restrict summary, __global void *restrict output, uint element, uint output_at, uint stride
#define OUTPUT_ARGUMENTS summary, output, element, output_at, stride

// A work-group's share of the problem. Rows count from the start of the head.
typedef struct {
    uint queries, keys, kv_heads, blocks, head, kv_head, first_query, part;
    // Where the head starts among all heads' rows, in quads.
    uint query_base, key_base;
} Share;

INLINE Share share_of(SIZE_PARAMETERS, uint head, uint tile, uint part) {
    const uint blocks = (keys + BLOCK - 1) / BLOCK, kv_head = head / (heads / kv_heads);
    const uint padded_queries = (queries + QUERIES - 1) / QUERIES * QUERIES;
    const Share share = {queries, keys, kv_heads, blocks, head, kv_head, tile * QUERIES, part,
                         head * (padded_queries / 4), kv_head * blocks * (BLOCK / 4)};
    return share;
}

// A channel quad of this group, counted within the head.
INLINE uint channel_quad(Share share, uint offset) { return share.part * 16 * CHANNEL_QUADS + offset; }

// The running softmax of a quad of queries.
typedef struct {
    float4 peak, total;
    float16 output[CHANNEL_QUADS];
} Running;

INLINE void start(__private Running *running) {
    running->peak = NO_PEAK;
    running->total = 0;
    EACH(c, CHANNEL_QUADS) running->output[c] = 0;
}

// Applies the masks, the last key's count and the end of the keys to one key's scores.
INLINE float4 adjusted(float4 scores, Share share, uint query, uint key, SCORE_PARAMETERS) {
#if CAUSAL || MASKED
    const uint4 own = query + (uint4)(0, 1, 2, 3);
#endif
#if MASKED
    const uint4 at = mask_at + share.head * mask_head + min(key, share.keys - 1) * mask_key +
                     min(own, (uint4)(share.queries - 1)) * mask_query;
    const float4 added = (float4)(load_value(mask, mask_element, at.x), load_value(mask, mask_element, at.y),
                                  load_value(mask, mask_element, at.z), load_value(mask, mask_element, at.w));
    scores = mad(added > mask_hides ? added : (float4)HIDDEN, M_LOG2E_F, scores);
#endif
#if CAUSAL
    scores = key + share.queries > own + share.keys ? (float4)HIDDEN : scores;
#endif
    return key + 1 < share.keys ? scores : key + 1 == share.keys ? scores + last_key_bonus : (float4)HIDDEN;
}

INLINE float16 scores_of(int16 acc, Share share, uint block, SCORE_PARAMETERS) {
    const uint query = share.first_query + 4 * Y, key = block * BLOCK + 4 * X;
    float16 s = convert_float16(acc) * in_each_column(load_scales(key_scales, share.key_base + key / 4)) *
                in_each_row(load_scales(query_scales, share.query_base + query / 4) * scale);
#if !CAUSAL && !MASKED
    if (block + 1 < share.blocks) return s;
#endif
    return (float16)(adjusted(s.lo.lo, share, query, key, SCORE_ARGUMENTS), adjusted(s.lo.hi, share, query, key + 1, SCORE_ARGUMENTS),
                     adjusted(s.hi.lo, share, query, key + 2, SCORE_ARGUMENTS), adjusted(s.hi.hi, share, query, key + 3, SCORE_ARGUMENTS));
}

INLINE float4 lane_peak(float16 s) { return fmax(fmax(s.lo.lo, s.lo.hi), fmax(s.hi.lo, s.hi.hi)); }

INLINE float4 block_peak(__local const float4 *peaks) {
    float4 peak = PEER(peaks, 0);
    EACH(x, 15) peak = fmax(peak, PEER(peaks, x + 1));
    return peak;
}

// Rescales the total and the output of each query whose running peak is under `peak`.
INLINE void raise_peak(__private Running *running, float4 peak) {
    if (any(peak > running->peak)) {
        peak = fmax(peak, running->peak);
        const float4 fade = powers(running->peak - peak);
        running->peak = peak;
        running->total *= fade;
        EACH(c, CHANNEL_QUADS) running->output[c] *= in_each_row(fade);
    }
}

#ifndef FLOAT_VALUES
// One word of probabilities for each query. Adding 2^23, whose bits are 0x4b000000, rounds into the low
// byte. Those bits are taken off the first key's, and fall off the top of the other three products.
INLINE uint4 probability_words(float16 scores, float4 peak) {
    const uint16 p = as_uint16(mad(tile_powers(scores - in_each_row(peak)), 255.0f, 8388608.0f));
    return (p.lo.lo - 0x4b000000u) + p.lo.hi * 0x100u + p.hi.lo * 0x10000u + p.hi.hi * 0x1000000u;
}

// Takes in a block's peak and this lane's words. Returns the block's weight. The total counts the
// rounded probabilities, so the result is an exact weighted mean.
INLINE float4 weigh(__private Running *running, float4 peak, uint4 words) {
    raise_peak(running, peak);
    const float4 weight = powers(peak - running->peak);
    // The dot product with four ones adds up a word's bytes.
    const int4 sum = unsigned_product(0, 0x01010101u, words).lo.lo;
    running->total = mad(convert_float4(sum), weight, running->total);
    return weight;
}

// Entry `index` of a block's values, which are [panel][16 words][8 quads].
INLINE uint value_index(Share share, uint block, uint index) {
    const uint panel = (share.kv_head * HEAD_WORDS + channel_quad(share, 0)) / 8 + index / 128;
    return (panel * share.blocks + block) * 128 + index % 128;
}

#if STAGED
#define VALUE_SPACE __local
#define VALUE_START(share, block, index) (index)
#else
#define VALUE_SPACE __global
#define VALUE_START value_index
#endif

// Adds one block's probabilities times values, PV_QUADS channel quads at a time.
INLINE void add_pv(__private Running *running, float4 weight, __local const uint4 *words,
                      VALUE_SPACE const uint4 *values, Share share, uint block) {
    EACH(pass, CHANNEL_QUADS / PV_QUADS) {
        int16 acc[PV_QUADS];
        VALUE_SPACE const uint4 *own[PV_QUADS];
        EACH(c, PV_QUADS) acc[c] = 0;
        EACH(c, PV_QUADS) own[c] = values + VALUE_START(share, block, quad_start(X + 16 * (pass * PV_QUADS + c), 16));
#pragma unroll DEPTH_UNROLL
        for (int word = 0; word < 16; ++word) {
            const uint4 p = PEER(words, word);
            uint4 v[PV_QUADS];
            EACH(c, PV_QUADS) v[c] = WORDS(own[c], word);
            EACH(c, PV_QUADS) acc[c] = unsigned_product(acc[c], v[c], p);
        }
        EACH(c, PV_QUADS) {
            const uint quad = pass * PV_QUADS + c;
            running->output[quad] = mad(convert_float16(acc[c]), in_each_row(weight), running->output[quad]);
        }
    }
}
#endif

// Divides by the totals and stores. Returns the largest magnitude. `shared` must be free.
INLINE uint finish(__private const Running *running, __local float4 *shared, Share share, OUTPUT_PARAMETERS) {
    shared[LANE] = running->total;
    barrier(CLK_LOCAL_MEM_FENCE);
    float4 total = 0;
    EACH(x, 16) total += PEER(shared, x);
    // The peak's own probability is at least 1, so only a query that sees no key has less.
    const float4 seen = total < 0.5f ? (float4)0 : (float4)1, inverse = seen / fmax(total, 0.5f);
    const uint query = share.first_query + 4 * Y;
    uint largest = 0;
    EACH(c, CHANNEL_QUADS) {
        const uint quad = channel_quad(share, X + 16 * c);
        float16 v = running->output[c] * in_each_row(inverse);
#ifndef FLOAT_VALUES
        // A weighted mean commutes with each channel's scale and zero point, so they are applied once.
        const uint quads = share.kv_heads * HEAD_WORDS, column = share.kv_head * HEAD_WORDS + quad;
        v = mad(v, in_each_column(summary[2 * quads + column]), in_each_column(summary[quads + column]) * in_each_row(seen));
#endif
        const uint at = output_at + query * stride + share.head * HEAD_WORDS + quad;
        if (query < share.queries) largest = max(largest, store_quad(output, element, at, v.s048c));
        if (query + 1 < share.queries) largest = max(largest, store_quad(output, element, at + stride, v.s159d));
        if (query + 2 < share.queries) largest = max(largest, store_quad(output, element, at + 2 * stride, v.s26ae));
        if (query + 3 < share.queries) largest = max(largest, store_quad(output, element, at + 3 * stride, v.s37bf));
    }
    return largest;
}
