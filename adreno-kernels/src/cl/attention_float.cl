// Attention in FP32, on queries, keys and values as they were given. It takes every query, or those that
// the guard of `softmax.cl` has listed. One program serves every size and mask.
//
// A work-group takes 32 queries, in the tiled arrangement, and stages its operands 64 channels at a time:
//
//   for each block of 64 keys:
//       1. for each 64 channels: stage the keys' and the queries'; scores += keys . queries
//       2. publish the peaks; rescale to the running peak; publish the probabilities
//       3. for each 64 channels of the part: stage the values'; output += values * probabilities
//
// Lane x scores keys x, x + 16 and so on. No query's result depends on which others share its group.

// Rows in local memory have a quad to spare, so that neighbouring ones start in different banks.
#define ROW_QUADS 17
#define PROBABILITY_QUADS (QUERIES / 4 + 1)

#define TENSOR(name) __global const void *name, uint name##_element, uint name##_at, uint name##_stride

// Stages 64 channels of a block's keys or values. Past the end it repeats the last key.
INLINE void stage_block(__local float4 *staged, __global const void *tensor, uint element, uint at, uint stride, uint first, uint keys) {
    EACH(c, BLOCK * 16 / LANES) {
        const uint row = c * (LANES / 16) + LANE / 16;
        staged[row * ROW_QUADS + LANE % 16] = load_quad(tensor, element, at + min(first + row, keys - 1) * stride + LANE % 16);
    }
}

// A tile of 4 rows of `staged`, `step` apart, with a row in each column.
INLINE float16 transposed(__local const float4 *staged, int step) {
    return (float16)(staged[0], staged[step * ROW_QUADS], staged[2 * step * ROW_QUADS], staged[3 * step * ROW_QUADS]).s048c159d26ae37bf;
}

INLINE float16 add_product(float16 acc, float4 rows, float4 columns) { return mad(in_each_column(rows), in_each_row(columns), acc); }

// The output may replace the queries if a head is one part.
KERNEL(LANES) attend_float(DISPATCH, PROBLEM_PARAMETERS, uint words, uint parts, uint causal, uint masked, float last_key_bonus,
                           TENSOR(q), TENSOR(k), TENSOR(v), uint listed, __global const uint *restrict redone,
                           __global void *output, uint element, uint output_at, uint stride) {
    __local float4 staged[BLOCK * ROW_QUADS], peaks[LANES];
    // First the queries, and then the probabilities as [key][query].
    __local float4 published[BLOCK * PROBABILITY_QUADS];
    __local uint chosen[QUERIES];

    const uint tiles = (queries + QUERIES - 1) / QUERIES, list = GROUP / tiles, head = list / parts, kv_head = head / (heads / kv_heads);
    const uint first = GROUP % tiles * QUERIES, count = listed ? redone[list] : queries;
    const uint part_words = words / parts, first_word = list % parts * part_words;
    if (LANE < QUERIES) {
        const uint place = min(first + LANE, count - 1);
        chosen[LANE] = listed && first < count ? redone[heads * parts + list * queries + place] : min(first + LANE, queries - 1);
    }
    barrier(CLK_LOCAL_MEM_FENCE);
    const uint4 query = (uint4)(chosen[4 * Y], chosen[4 * Y + 1], chosen[4 * Y + 2], chosen[4 * Y + 3]);
    uint last_query = 0;
    for (uint i = 0; i < QUERIES; ++i) last_query = max(last_query, chosen[i]);
    // One key is scored even if none is seen, so that a query which is not finite is noticed.
    const uint visible = first >= count ? 0 : causal ? max(keys_before(last_query, queries, keys), 1u) : keys;

    // Zero times a value that is not finite is a NaN, which stays. Values need no such test: they reach the output.
    float4 peak = NO_PEAK, total = 0, poison = 0;
    float16 mixed[2] = {(float16)0, (float16)0};
    for (uint first_key = 0; first_key < visible; first_key += BLOCK) {
        // 1. Scores.
        float16 acc = 0;
        for (uint word = 0; word < words; word += 16) {
            barrier(CLK_LOCAL_MEM_FENCE);
            stage_block(staged, k, k_element, k_at + kv_head * words + word, k_stride, first_key, keys);
            EACH(c, QUERIES * 16 / LANES) {
                const uint row = c * (LANES / 16) + LANE / 16;
                published[row * ROW_QUADS + LANE % 16] = load_quad(q, q_element, q_at + chosen[row] * q_stride + head * words + word + LANE % 16);
            }
            barrier(CLK_LOCAL_MEM_FENCE);
#pragma unroll 4
            for (int quad = 0; quad < 16; ++quad) {
                const float16 a = transposed(staged + X * ROW_QUADS + quad, 16), b = transposed(published + 4 * Y * ROW_QUADS + quad, 1);
                acc = add_product(add_product(acc, a.lo.lo, b.lo.lo), a.lo.hi, b.lo.hi);
                acc = add_product(add_product(acc, a.hi.lo, b.hi.lo), a.hi.hi, b.hi.hi);
            }
        }
        acc *= scale;
        poison += column_sums(acc * 0.0f);
        float4 rows[4] = {acc.lo.lo, acc.lo.hi, acc.hi.lo, acc.hi.hi};
        EACH(row, 4) {
            const uint key = first_key + X + 16 * row;
            rows[row] += key + 1 < keys ? 0.0f : key + 1 == keys ? last_key_bonus : HIDDEN;
            if (masked) rows[row] = with_mask(rows[row], head, query, key, PROBLEM_ARGUMENTS);
            if (causal) rows[row] = with_causal_mask(rows[row], query, key, queries, keys);
        }
        const float16 scores = (float16)(rows[0], rows[1], rows[2], rows[3]);
        peaks[LANE] = column_peaks(scores);
        barrier(CLK_LOCAL_MEM_FENCE);

        // 2. Probabilities.
        const float4 raised = fmax(peak, shared_peak(peaks)), fade = powers(peak - raised);
        const float16 p = tile_powers(scores - in_each_row(raised));
        peak = raised;
        total = mad(total, fade, column_sums(p));
        __local float4 *own = published + X * PROBABILITY_QUADS + Y;
        own[0] = p.lo.lo;
        own[16 * PROBABILITY_QUADS] = p.lo.hi;
        own[32 * PROBABILITY_QUADS] = p.hi.lo;
        own[48 * PROBABILITY_QUADS] = p.hi.hi;

        // 3. The PV product. Each turn takes the first tile, and swaps it with the second if there are two.
        // A short context ends long before its block does.
        const int seen = min((uint)BLOCK, visible - first_key);
        for (uint word = 0; word < part_words; word += 16) {
            barrier(CLK_LOCAL_MEM_FENCE);
            stage_block(staged, v, v_element, v_at + kv_head * words + first_word + word, v_stride, first_key, keys);
            barrier(CLK_LOCAL_MEM_FENCE);
            float16 tile = mixed[0] * in_each_row(fade);
#pragma unroll 8
            for (int key = 0; key < seen; ++key) tile = add_product(tile, (staged + X)[key * ROW_QUADS], (published + Y)[key * PROBABILITY_QUADS]);
            mixed[0] = part_words > 16 ? mixed[1] : tile;
            mixed[1] = tile;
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
