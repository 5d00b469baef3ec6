// Online softmax and the PV product in INT8, which all variants share, and so round alike.
//
// A key's *weight* is its probability times the scale of its INT8 values: the logarithm of that scale is
// added to the score. So a key that takes most of the probability with tiny values, as the first token of
// a language model does, leaves the bytes' range to the others. A block goes through these stages:
//
//   scores_of      the INT8 dot products, times both scales, with the masks
//   move_to        the block's peak becomes the reference, and all sums so far fade to match
//   weigh          weight = 2^(score - reference), as bytes of 0..255 for dp4a; and the block's sums
//   add_pv         output = fade * output + values . bytes, with the dot products exact in INT32
//   finish         after the last block: output / total; and the guard
//
// The bytes are relative to their own block's peak, so a long flat tail beside a dominant key keeps its mass.
//
// The *guard* estimates each query's error from the keys that it sees, and lists those that INT8 serves badly
// for `attention_float.cl`. Nothing here lets a key of weight zero change a bit.
//
// In a tile, each row is one key or channel of a quad. OWN_QUERIES and OWN_QUADS say which query and quad
// each column is, which depends on how the lanes are arranged.

#define OWN_QUADS (FIRST_QUAD + QUAD_STEP * (uint4)(0, 1, 2, 3))
#define PARTS (HEAD_WORDS / (16 * CHANNEL_QUADS))
// The uint4 that hold one block of a panel of values, and of all the group's panels.
#define VALUE_PANEL 128
#define VALUE_SLAB (2 * CHANNEL_QUADS * VALUE_PANEL)

// The root mean square of the INT8 values of a row that is roughly Gaussian, as a rotated one is.
#define TYPICAL 45.0f
// The guard's limit on a query's estimated relative error. Gaussian data is at 0.014.
#define MOST_ERROR 0.04f
// And on the share of its weight that rounding adds or takes away. With centred values that matters less.
#define MOST_DRIFT (CENTRED ? 0.03f : 0.0125f)
// A block whose peak is so many powers of two under a query's greatest is left out. That keeps the sums in range.
#define NEGLIGIBLE 48.0f

#define SCALE_PARAMETERS \
    __global const uint4 *restrict query_scales, __global const uint4 *restrict key_scales, __global const uint4 *restrict value_scales
#define SCALE_ARGUMENTS query_scales, key_scales, value_scales
// A head has `channels` that are not padding.
#define OUTPUT_PARAMETERS                                                                                  \
    uint channels, __global const float4 *restrict value_summary, uint mean_at, uint reach_at,             \
        volatile __global uint *redone, __global void *restrict output, uint element, uint output_at, uint stride
#define OUTPUT_ARGUMENTS channels, value_summary, mean_at, reach_at, redone, output, element, output_at, stride

// A work-group's share of the problem.
typedef struct {
    uint blocks, head, kv_head, first_query, end_query, part;
    // Where its queries, and its head's keys, start among all heads' rows.
    uint query_base, key_base;
} Share;

INLINE Share share_of(uint head, uint first_query, uint end_query, uint part, PROBLEM_PARAMETERS) {
    const uint blocks = (keys + BLOCK - 1) / BLOCK, kv_head = head / (heads / kv_heads);
    const Share share = {blocks, head, kv_head, first_query, end_query, part,
                         head * ((queries + BLOCK - 1) / BLOCK * BLOCK) + first_query, kv_head * blocks * BLOCK};
    return share;
}

// A tile of what each column's quad has in an array, which `first` is the first column's entry of.
INLINE float16 of_quads(__global const float4 *restrict first, int stride) {
    stride *= QUAD_STEP;
    return (float16)(first[0], first[stride], first[2 * stride], first[3 * stride]).s048c159d26ae37bf;
}

// `Keys` are those of a lane's tile: each column's entry of the index, or else the block's number.
// `of_keys` is one of the two figures that lie beside each quad of them.
#if SPARSE
typedef uint4 Keys;

INLINE Keys keys_of(__global const uint *index, uint block) {
#define OF_COLUMN(column) entry_of(index, block, FIRST_QUAD + column * QUAD_STEP)
    return (uint4)(OF_COLUMN(0), OF_COLUMN(1), OF_COLUMN(2), OF_COLUMN(3));
}

INLINE uint4 quads_of(Keys own) { return (uint4)(quad_of(own.x), quad_of(own.y), quad_of(own.z), quad_of(own.w)); }

INLINE float16 of_keys(__global const uint4 *restrict figures, int which, Share share, Keys own) {
    __global const float4 *first = (__global const float4 *)figures + which;
    const uint4 at = share.key_base / 2 + 2 * quads_of(own);
    return (float16)(first[at.x], first[at.y], first[at.z], first[at.w]).s048c159d26ae37bf;
}
#else
typedef uint Keys;

INLINE Keys keys_of(__global const uint *index, uint block) { return block; }

INLINE uint4 quads_of(Keys block) { return block * (BLOCK / 4) + OWN_QUADS; }

INLINE float16 of_keys(__global const uint4 *restrict figures, int which, Share share, Keys block) {
    return of_quads((__global const float4 *)figures + (share.key_base / 2 + block * (BLOCK / 2) + 2 * FIRST_QUAD) + which, 2);
}
#endif

// Each column's query scale, times attention's own.
INLINE float4 query_units(__global const uint4 *restrict query_scales, Share share, float scale) {
    __global const float *scales = (__global const float *)query_scales + (SPARSE ? 0 : 2 * share.query_base);
    const uint4 rows = SPARSE ? share.query_base + min(OWN_QUERIES, (uint4)(share.end_query - share.first_query - 1)) : OWN_QUERIES;
    const uint4 at = rows / 4 * 8 + rows % 4;
    return (float4)(scales[at.x], scales[at.y], scales[at.z], scales[at.w]) * scale;
}

#if SPARSE
INLINE float16 scores_of(int16 acc, float4 units, Share share, Keys own, SCALE_PARAMETERS, PROBLEM_PARAMETERS) {
#define SHOWN(row) (int4)(shows(own.x, row), shows(own.y, row), shows(own.z, row), shows(own.w, row))
    const float16 added = (int16)(SHOWN(0), SHOWN(1), SHOWN(2), SHOWN(3)) != 0 ? of_keys(value_scales, 0, share, own) : (float16)HIDDEN;
    return mad(convert_float16(acc) * of_keys(key_scales, 0, share, own), in_each_row(units), added);
}
#else
INLINE float16 scores_of(int16 acc, float4 units, Share share, Keys block, SCALE_PARAMETERS, PROBLEM_PARAMETERS) {
    // Keys past the end are hidden by what is added.
    const float16 s = mad(convert_float16(acc) * of_keys(key_scales, 0, share, block), in_each_row(units),
                          of_keys(value_scales, 0, share, block));
    float4 rows[4] = {s.lo.lo, s.lo.hi, s.hi.lo, s.hi.hi};
    const uint4 query = share.first_query + OWN_QUERIES, key = block * BLOCK + 4 * OWN_QUADS;
    if (MASKED) EACH(row, 4) rows[row] = with_mask(rows[row], share.head, query, key + row, PROBLEM_ARGUMENTS);
    if (CAUSAL && (block + 1) * BLOCK > keys_before(share.first_query, queries, keys))
        EACH(row, 4) rows[row] = with_causal_mask(rows[row], query, key + row, queries, keys);
    return (float16)(rows[0], rows[1], rows[2], rows[3]);
}
#endif

// A block's weights as bytes, and their sums down each column.
typedef struct {
    uint4 words;
    // Of the probabilities; of the variance that rounding gives the output, over TYPICAL squared; of the weights.
    float4 total, variance, weight;
} Weighed;

// The softmax so far. The sums and the output are relative to `reference`.
typedef struct {
    float4 peak, reference;
    // The rows are those of `Weighed`, and the sum of the bytes.
    float16 sums, output[CHANNEL_QUADS];
} Running;

INLINE void start(__private Running *running) {
    running->peak = running->reference = NO_PEAK;
    running->sums = 0;
    EACH(c, CHANNEL_QUADS) running->output[c] = 0;
}

INLINE int4 counts(__private const Running *running, float4 peak) { return running->peak - peak < NEGLIGIBLE; }

// Returns the fade.
INLINE float4 move_to(__private Running *running, float4 peak) {
    const float4 before = running->reference;
    running->reference = counts(running, peak) ? peak : before;
    running->peak = fmax(running->peak, peak);
    return powers(before - running->reference);
}

INLINE float4 column_products(float16 a, float16 b) {
    return mad(a.hi.hi, b.hi.hi, mad(a.hi.lo, b.hi.lo, mad(a.lo.hi, b.lo.hi, a.lo.lo * b.lo.lo)));
}

INLINE Weighed weigh(float16 scores, float4 reference, float4 units, Share share, Keys own, SCALE_PARAMETERS) {
    const float16 weights = tile_powers(scores - in_each_row(reference));
    Weighed weighed;
    // Adding 2^23, whose bits are 0x4b000000, rounds into the low byte. Those bits are taken off the first
    // key's, and fall off the top of the other three products.
    const uint16 bytes = as_uint16(mad(weights, 255.0f, 8388608.0f));
    weighed.words = (bytes.lo.lo - 0x4b000000u) + bytes.lo.hi * 0x100u + bytes.hi.lo * 0x10000u + bytes.hi.hi * 0x1000000u;
    const float16 inverses = of_keys(value_scales, 1, share, own);
    weighed.total = column_products(weights, CENTRED ? inverses : fabs(inverses));
    // Keys whose values are alike round alike, so coarse values' errors may add up. Their weight is overstated,
    // so that it passes the limit on drift if they have half of all.
    weighed.weight = CENTRED ? folded(weights) : column_products(weights, inverses < 0.0f ? (float16)(1 + 2 * MOST_DRIFT) : (float16)1);
    // Rounding has a variance of 1/12. In a score, each channel of the query meets a rounded one of the key and
    // the reverse, and the error changes the key's weight in proportion. The values' own rounding comes on top:
    // for that, the weights stand in for their squares.
    const float16 coarseness = weights * of_keys(key_scales, 0, share, own);
    const float of_scores = 4 * HEAD_WORDS * TYPICAL * TYPICAL / 6 * M_LN2_F * M_LN2_F, of_values = 1 / (12 * TYPICAL * TYPICAL);
    weighed.variance = mad(column_products(coarseness, coarseness), units * units * of_scores, weighed.weight * of_values);
    return weighed;
}

INLINE void add_sums(__private Running *running, float4 fade, Weighed weighed) {
    // The dot product with four ones adds up a word's bytes.
    const float4 bytes = convert_float4(unsigned_product(0, 0x01010101u, weighed.words).lo.lo);
    running->sums = mad(running->sums, (float16)(fade, fade * fade, fade, fade), (float16)(weighed.total, weighed.variance, weighed.weight, bytes));
}

// Where a block of the group's values starts. They are [panel][block][16 words][8 quads].
INLINE uint first_value(Share share, uint block) {
    return ((share.kv_head * PARTS + share.part) * 2 * CHANNEL_QUADS * share.blocks + block) * VALUE_PANEL;
}

// What is staged at this `place` of that block.
INLINE uint value_at(Share share, uint block, uint place) {
    return first_value(share, block) + place / VALUE_PANEL * share.blocks * VALUE_PANEL + place % VALUE_PANEL;
}

INLINE void add_pv(__private Running *running, float4 fade, __local const uint4 *words, OPERAND values, Share share,
                   __global const uint *index, uint block) {
    const uint first = STAGED ? 0 : first_value(share, SPARSE ? 0 : block), stride = STAGED ? VALUE_PANEL : share.blocks * VALUE_PANEL;
    EACH(pass, CHANNEL_QUADS / PV_QUADS) {
        int16 acc[PV_QUADS];
        EACH(c, PV_QUADS) acc[c] = 0;
        multiply_values(acc, values, anchored(first + 2 * pass * PV_QUADS * stride), stride, words, index, block);
        EACH(c, PV_QUADS) {
            const uint tile = pass * PV_QUADS + c;
            running->output[tile] = mad(running->output[tile], in_each_row(fade), convert_float16(acc[c]));
        }
    }
}

INLINE float4 sum_over_lanes(__local float4 *shared, float4 own) {
    barrier(CLK_LOCAL_MEM_FENCE);
    shared[LANE] = own;
    barrier(CLK_LOCAL_MEM_FENCE);
    return shared_sum(shared);
}

// Stores the outputs that pass the guard, and lists the other queries. Returns the largest magnitude.
INLINE uint finish(__private Running *running, __local float4 *shared, Share share, uint queries, uint heads, OUTPUT_PARAMETERS) {
    float16 sums = running->sums;
#pragma unroll 1
    for (uint row = 0; row < 4; ++row) sums = (float16)(sums.lo.hi, sums.hi, sum_over_lanes(shared, sums.lo.lo));
    const float4 total = sums.lo.lo, variance = sums.lo.hi, weight = sums.hi.lo, bytes = sums.hi.hi;
    // A query that sees no key gives zeros.
    const float4 inverse = total > 0.0f ? 1.0f / total : (float4)0;

    const uint4 quads = share.part * 16 * CHANNEL_QUADS + OWN_QUADS;
    float4 roots = 0;
    EACH(c, CHANNEL_QUADS) {
        float16 v = running->output[c] * in_each_row(inverse / 255.0f), size = fabs(v);
        if (CENTRED) {
            // A weighted mean commutes with each channel's mean and reach, so they are applied once.
            __global const float4 *column = value_summary + share.kv_head * HEAD_WORDS + quads.x + 16 * c;
            const float16 reach = of_quads(column + reach_at, 1);
            v = mad(v, reach, of_quads(column + mean_at, 1));
            size = fmin(fabs(v) * native_recip(fmax(reach, FLT_MIN)), 1.0f);
        }
        running->output[c] = v;
        roots += folded(native_sqrt(size));
    }
    // The error is set against the square of the channels' mean root, since one huge channel hardly moves that.
    // For Gaussian values it is 0.676 deviations.
    const float4 root = sum_over_lanes(shared, roots) / (float)min(channels - share.part * 64 * CHANNEL_QUADS, 64u * CHANNEL_QUADS);
    const int4 is_precise = TYPICAL * native_sqrt(variance) * inverse <= MOST_ERROR / 0.676f * root * root;
    const int4 passes = fabs(bytes / 255.0f - weight) <= MOST_DRIFT * weight ? is_precise : (int4)0;

    const uint list = share.head * PARTS + share.part;
    uint largest = 0;
    // Each turn takes the first column, and moves the others up.
    uint16 columns = (uint16)(share.first_query + OWN_QUERIES, quads, OWN_QUADS, as_uint4(passes));
#pragma unroll 1
    for (uint column = 0; column < 4; ++column, columns = columns.s123056749ab8defc) {
        const uint query = columns.s0, quad = columns.s4, at = output_at + query * stride + share.head * HEAD_WORDS + quad;
        const bool is_own = query < share.end_query, is_first = columns.s8 == 0, has_passed = columns.sc != 0;
        EACH(c, CHANNEL_QUADS) {
            if (is_own && has_passed) largest = max(largest, store_quad(output, element, at + 16 * c, running->output[c].s048c));
            running->output[c] = running->output[c].s123056749ab8defc;
        }
#if SPARSE
        if (is_own && is_first) redone[list * queries + query] = !has_passed;
#else
        if (is_own && !has_passed && is_first) redone[heads * PARTS + list * queries + atomic_inc(redone + list)] = query;
#endif
    }
    return largest;
}
