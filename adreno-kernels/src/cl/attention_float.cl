// Attention in FP32, on queries, keys and values as they were given. It takes every query, or those that
// the guard of `softmax.cl` has listed. One program serves every size and mask, and with SPARSE another
// takes the blocks of an index: see `attention_lists.cl`.
//
// A work-group takes 64 queries, in the tiled arrangement, and stages its operands in slabs of 8 KiB:
//
//   for each block of 64 keys:
//       1. for each 32 channels: stage the keys' and the queries'; scores += keys . queries
//       2. publish the peaks; rescale to the running peak; publish the probabilities
//       3. for each 16 keys: stage the part's values; output += values * probabilities
//
// Lane x scores keys x, x + 16 and so on. No query's result depends on which others share its group.

// The quads of a slab's row of keys or queries, and of a row of probabilities. Each has one to spare, so that
// neighbouring rows start in different banks.
#define SLAB_QUADS (8 + 1)
#define PROBABILITY_QUADS (QUERIES / 4 + 1)

#define TENSOR(name) __global const void *name, uint name##_element, uint name##_at, uint name##_stride

// A tile of 4 rows of a slab, `step` apart, with a row in each column.
INLINE float16 transposed(__local const float4 *slab, int step) {
    return (float16)(slab[0], slab[step * SLAB_QUADS], slab[2 * step * SLAB_QUADS], slab[3 * step * SLAB_QUADS]).s048c159d26ae37bf;
}

INLINE float16 add_product(float16 acc, float4 rows, float4 columns) { return mad(in_each_column(rows), in_each_row(columns), acc); }

// The key at a place in the blocks. The last one stands in for those beyond.
#if SPARSE
#define ENTRY_AT(place) index[ENTRIES + (place) / 4]
#define KEY_AT(place) min(4 * quad_of(ENTRY_AT(place)) + (place) % 4, keys - 1)
#else
#define KEY_AT(place) min(place, keys - 1)
#endif

// The output may replace the queries if a head is one part.
KERNEL(LANES) attend_float(DISPATCH, PROBLEM_PARAMETERS,
#if SPARSE
                           SPARSE_PARAMETERS,
#endif
                           uint words, uint parts, uint causal, uint masked, float last_key_bonus,
                           TENSOR(q), TENSOR(k), TENSOR(v), uint listed, __global const uint *restrict redone,
                           __global void *output, uint element, uint output_at, uint stride) {
    __local float4 staged[BLOCK * SLAB_QUADS], peaks[LANES];
    // First the queries, and then the probabilities as [key][query].
    __local float4 published[BLOCK * PROBABILITY_QUADS];
    __local uint chosen[QUERIES];

#if !SPARSE
    const uint tiles = (queries + QUERIES - 1) / QUERIES;
#endif
    const uint list = GROUP / tiles, head = list / parts, kv_head = head / (heads / kv_heads);
    const uint part_words = words / parts, first_word = list % parts * part_words;
#if SPARSE
    // The span's queries that are wanted move to the front, so that the lanes beyond them can rest.
    const Span span = span_of(GROUPS, queries, QUERIES, first_tile + GROUP % tiles);
    if (LANE < QUERIES) chosen[LANE] = span.first + LANE < span.end && (!listed || redone[list * queries + span.first + LANE]);
    barrier(CLK_LOCAL_MEM_FENCE);
    uint first = 0, count = 0, own_query = span.first;
    for (uint i = 0; i < QUERIES; count += chosen[i++])
        if (chosen[i] && count <= LANE) own_query = span.first + i;
    barrier(CLK_LOCAL_MEM_FENCE);
    if (LANE < QUERIES) chosen[LANE] = own_query;
#else
    const uint first = GROUP % tiles * QUERIES, count = listed ? redone[list] : queries;
    if (LANE < QUERIES) {
        const uint place = min(first + LANE, count - 1);
        chosen[LANE] = listed && first < count ? redone[heads * parts + list * queries + place] : min(first + LANE, queries - 1);
    }
#endif
    barrier(CLK_LOCAL_MEM_FENCE);
    const uint4 query = (uint4)(chosen[4 * Y], chosen[4 * Y + 1], chosen[4 * Y + 2], chosen[4 * Y + 3]);
    const bool has_queries = !SPARSE || 4 * Y < count;
#if SPARSE
    __global const uint *index = INDEX_OF(head, span);
    const uint visible = count == 0 ? 0 : BLOCK * *index;
#else
    uint last_query = 0;
    for (uint i = 0; i < QUERIES; ++i) last_query = max(last_query, chosen[i]);
    // One key is scored even if none is seen, so that a query which is not finite is noticed.
    const uint visible = first >= count ? 0 : causal ? max(keys_before(last_query, queries, keys), 1u) : keys;
#endif

    // Zero times a value that is not finite is a NaN, which stays. Values need no such test: they reach the output.
    float4 peak = NO_PEAK, total = 0, poison = 0;
    float16 mixed[2] = {(float16)0, (float16)0};
    for (uint first_key = 0; first_key < visible; first_key += BLOCK) {
        // 1. Scores.
        float16 acc = 0;
        for (uint word = 0; word < words; word += 8) {
            float4 own_keys[2], own_queries[2];
            EACH(c, 2) {
                const uint row = 32 * c + LANE / 8, quad = word + LANE % 8;
                own_keys[c] = load_quad(k, k_element, k_at + KEY_AT(first_key + row) * k_stride + kv_head * words + quad);
                own_queries[c] = load_quad(q, q_element, q_at + chosen[row] * q_stride + head * words + quad);
            }
            barrier(CLK_LOCAL_MEM_FENCE);
            EACH(c, 2) {
                const uint at = (32 * c + LANE / 8) * SLAB_QUADS + LANE % 8;
                staged[at] = own_keys[c];
                published[at] = own_queries[c];
            }
            barrier(CLK_LOCAL_MEM_FENCE);
            if (has_queries) {
#pragma unroll 4
                for (int quad = 0; quad < 8; ++quad) {
                    const float16 a = transposed(staged + X * SLAB_QUADS + quad, 16), b = transposed(published + 4 * Y * SLAB_QUADS + quad, 1);
                    acc = add_product(add_product(acc, a.lo.lo, b.lo.lo), a.lo.hi, b.lo.hi);
                    acc = add_product(add_product(acc, a.hi.lo, b.hi.lo), a.hi.hi, b.hi.hi);
                }
            }
        }
        acc *= scale;
        poison += folded(acc * 0.0f);
        float4 rows[4] = {acc.lo.lo, acc.lo.hi, acc.hi.lo, acc.hi.hi};
        EACH(row, 4) {
            const uint key = first_key + X + 16 * row;
#if SPARSE
            if (!shows(ENTRY_AT(key), key % 4)) rows[row] = HIDDEN;
#else
            rows[row] += key + 1 < keys ? 0.0f : key + 1 == keys ? last_key_bonus : HIDDEN;
            if (masked) rows[row] = with_mask(rows[row], head, query, key, PROBLEM_ARGUMENTS);
            if (causal) rows[row] = with_causal_mask(rows[row], query, key, queries, keys);
#endif
        }
        const float16 scores = (float16)(rows[0], rows[1], rows[2], rows[3]);
        peaks[LANE] = folded_peak(scores);
        barrier(CLK_LOCAL_MEM_FENCE);

        // 2. Probabilities.
        const float4 raised = fmax(peak, shared_peak(peaks)), fade = powers(peak - raised);
        const float16 p = tile_powers(scores - in_each_row(raised));
        peak = raised;
        total = mad(total, fade, folded(p));
        __local float4 *own = published + X * PROBABILITY_QUADS + Y;
        own[0] = p.lo.lo;
        own[16 * PROBABILITY_QUADS] = p.lo.hi;
        own[32 * PROBABILITY_QUADS] = p.hi.lo;
        own[48 * PROBABILITY_QUADS] = p.hi.hi;

        // 3. The PV product. A short context ends long before its block does. A part of 64 channels is made twice.
        EACH(c, 2) mixed[c] *= in_each_row(fade);
        for (uint done = 0; done < min((uint)BLOCK, visible - first_key); done += 16) {
            const uint at = v_at + KEY_AT(first_key + done + LANE / 16) * v_stride + kv_head * words + first_word + LANE % 16;
            const float4 low = load_quad(v, v_element, at), high = load_quad(v, v_element, at + part_words - 16);
            barrier(CLK_LOCAL_MEM_FENCE);
            staged[LANE] = low;
            staged[LANES + LANE] = high;
            barrier(CLK_LOCAL_MEM_FENCE);
            __local const float4 *values = staged + X, *probabilities = published + done * PROBABILITY_QUADS + Y;
            if (has_queries) {
#pragma unroll 8
                for (int key = 0; key < 16; ++key)
                    EACH(c, 2) mixed[c] = add_product(mixed[c], values[c * LANES + 16 * key], probabilities[key * PROBABILITY_QUADS]);
            }
        }
    }
    peaks[LANE] = total;
    // Every lane has read the queries before one stores over them.
    barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE);
    total = shared_sum(peaks);

    // The peak's own probability is 1, so only a query that sees no key has less.
    const float4 inverse = total < 0.5f ? (float4)0 : 1.0f / total;
    uint largest = magnitude(poison);
    output_at += head * words + first_word + X;
    EACH(c, 2) {
        const float16 result = mixed[c] * in_each_row(inverse);
        const uint4 at = output_at + query * stride + 16 * c;
        const uint left = 16 * c < part_words ? sub_sat(count, first + 4 * Y) : 0;
        if (left > 0) largest = max(largest, store_quad(output, element, at.x, result.s048c));
        if (left > 1) largest = max(largest, store_quad(output, element, at.y, result.s159d));
        if (left > 2) largest = max(largest, store_quad(output, element, at.z, result.s26ae));
        if (left > 3) largest = max(largest, store_quad(output, element, at.w, result.s37bf));
    }
    report(status, stage, largest, element);
}
