// Attention for a few queries, in FP32, on keys and values where they lie.
//
// Its time is that of reading the cache, and a few queries cannot fill a GPU. So the keys are cut into
// runs, each with a softmax of its own, and `merge` joins them. The queries of all the heads that share
// a key head are that head's rows. A work-group takes 8 rows and one run, so those rows share one read
// of each key and value.
//
//   stage the queries
//   for each block of LANES keys:
//       1. each lane scores one key for the 8 rows;                          barrier
//       2. find the block's peaks;                                           barrier
//       3. rescale to the running peak; publish the probabilities;           barrier
//       4. each lane adds some keys' values to its quad of channels
//   add up the lanes' accumulators
//
// It leaves a record: two tiles of 4 rows for each quad of channels, then the rows' peaks and totals.
//
// With SPARSE the mask holds the lists. A key that no row lists is only read, to see that FP16 can hold it.

#define ROWS 8
#define SIZE_PARAMETERS uint queries, uint heads, uint kv_heads, uint channels, uint runs
#define EIGHT(type, f, v) (type)(f(v.s0), f(v.s1), f(v.s2), f(v.s3), f(v.s4), f(v.s5), f(v.s6), f(v.s7))
#define GROUP_OF(token) group_of(GROUPS, token)
#define MASK_VALUE(at) load_value(mask, mask_element, at)

INLINE float8 row_powers(float8 x) { return (float8)(powers(x.lo), powers(x.hi)); }

// A tile has a channel in each row and a query in each column.
INLINE float4 scored(float4 acc, float16 tile, float4 key) {
    return mad(tile.hi.hi, key.w, mad(tile.hi.lo, key.z, mad(tile.lo.hi, key.y, mad(tile.lo.lo, key.x, acc))));
}

KERNEL(LANES) attend_few(DISPATCH, SIZE_PARAMETERS, uint keys, uint run_keys, uint causal, uint masked, float scale,
                         float last_key_bonus, float mask_hides, __global const void *restrict q, STRIDES(q),
                         __global const void *restrict k, STRIDES(k), __global const void *restrict v, STRIDES(v),
                         __global const void *restrict mask, STRIDES(mask),
#if SPARSE
                         GROUPS_PARAMETERS,
#endif
                         __global float16 *restrict records) {
    // First the queries, and at the end each lane's accumulators.
    __local float16 tiles[2 * LANES];
    __local float8 scores[LANES], peaks[LANES / 8], probabilities[LANES];
    const uint sharing = heads / kv_heads, rows = queries * sharing, row_tiles = (rows + ROWS - 1) / ROWS;
    const uint first_row = GROUP % row_tiles * ROWS, run = GROUP / row_tiles % runs;
    const uint kv_head = GROUP / row_tiles / runs % kv_heads, batch = GROUP / row_tiles / runs / kv_heads;
    const uint quads = (channels + 3) / 4, parts = LANES / quads;
    // A program takes only operands and masks that FP16 can hold.
    const bool is_strict = is_in_program(stage);
    uint largest = 0;

    for (uint index = LANE; index < 2 * quads; index += LANES) {
        float16 tile = 0;
#pragma unroll 1
        for (uint offset = 0; offset < 4; ++offset) {
            const uint row = min(first_row + index % 2 * 4 + offset, rows - 1);
            const float4 own = load_channels(q, LINE(q, batch, row / sharing, kv_head * sharing + row % sharing), index / 2 * 4, channels);
            largest = max(largest, magnitude(own));
            tile = (float16)(tile.lo.hi, tile.hi, own);
        }
        tiles[index] = tile.s048c159d26ae37bf;
    }
    barrier(CLK_LOCAL_MEM_FENCE);

    const uint8 row = min(first_row + (uint8)(0, 1, 2, 3, 4, 5, 6, 7), (uint8)(rows - 1)), query = row / sharing;
#if SPARSE
    const uint8 lists = mask_at + batch * mask_batch + EIGHT(uint8, GROUP_OF, query) * mask_token +
                        (kv_head * sharing + row % sharing) * mask_head;
#endif
    float8 peak = NO_PEAK, total = 0;
    float16 low = 0, high = 0;
    const uint end = min(keys, (run + 1) * run_keys);
    for (uint first = run * run_keys; first < end; first += LANES) {
        // 1. Scores.
        const uint key = first + LANE;
        float8 s = HIDDEN;
        if (key < end) {
#if SPARSE
            const uint8 flags = lists + GROUP_OF(key) * mask_channel;
            const int8 is_listed = EIGHT(float8, MASK_VALUE, flags) > 0.5f;
#else
            const int8 is_listed = -1;
#endif
            s = 0;
            for (uint quad = 0; quad < quads; ++quad) {
                const float4 own = load_channels(k, LINE(k, batch, key, kv_head), 4 * quad, channels);
                largest = max(largest, magnitude(own));
                if (!SPARSE || any(is_listed)) s = (float8)(scored(s.lo, tiles[2 * quad], own), scored(s.hi, tiles[2 * quad + 1], own));
            }
            s = s * scale + (key + 1 == keys ? last_key_bonus : 0.0f);
            if (SPARSE) {
                s = is_listed ? s : (float8)HIDDEN;
            } else if (masked) {
                const uint8 at = mask_at + batch * mask_batch + key * mask_channel + query * mask_token +
                                 (kv_head * sharing + row % sharing) * mask_head;
                const float8 added = EIGHT(float8, MASK_VALUE, at);
                if (is_strict) largest = max(largest, max(mask_magnitude(added.lo), mask_magnitude(added.hi)));
                s = added > mask_hides ? mad(added, M_LOG2E_F, s) : (float8)HIDDEN;
            }
            if (causal) s = key + queries > query + keys ? (float8)HIDDEN : s;
        }
        scores[LANE] = s;
        barrier(CLK_LOCAL_MEM_FENCE);

        // 2. Peaks, of 8 keys each here and of all of them below.
        if (LANE < LANES / 8) {
            float8 some = NO_PEAK;
            for (uint lane = LANE; lane < LANES; lane += LANES / 8) some = fmax(some, scores[lane]);
            peaks[LANE] = some;
        }
        barrier(CLK_LOCAL_MEM_FENCE);

        // 3. Probabilities.
        float8 raised = peak;
        for (uint lane = 0; lane < LANES / 8; ++lane) raised = fmax(raised, peaks[lane]);
        const float8 fade = row_powers(peak - raised), p = row_powers(s - raised);
        peak = raised;
        total = mad(total, fade, p);
        low *= in_each_column(fade.lo);
        high *= in_each_column(fade.hi);
        probabilities[LANE] = p;
        barrier(CLK_LOCAL_MEM_FENCE);

        // 4. The PV product: `parts` lanes share each quad of channels.
        const uint own_keys = LANE < parts * quads ? min((uint)LANES, end - first) : 0;
        for (uint offset = LANE / quads; offset < own_keys; offset += parts) {
            const float4 own = load_channels(v, LINE(v, batch, first + offset, kv_head), LANE % quads * 4, channels);
            const float8 weights = probabilities[offset];
            largest = max(largest, magnitude(own));
            if (SPARSE && all(weights == 0.0f)) continue;
            low = mad(in_each_row(own), in_each_column(weights.lo), low);
            high = mad(in_each_row(own), in_each_column(weights.hi), high);
        }
    }
    tiles[2 * LANE] = low;
    tiles[2 * LANE + 1] = high;
    scores[LANE] = total;
    barrier(CLK_LOCAL_MEM_FENCE);

    records += GROUP * (2 * quads + 1);
    for (uint index = LANE; index < 2 * quads; index += LANES) {
        float16 sum = 0;
        for (uint part = 0; part < parts; ++part) sum += tiles[2 * part * quads + index];
        records[index] = sum;
    }
    if (LANE == 0) {
        float8 sum = 0;
        for (uint lane = 0; lane < LANES; ++lane) sum += scores[lane];
        records[2 * quads] = (float16)(peak, sum);
    }
    report(status, stage, largest, is_strict ? F16 : F32);
}

// Each of `count` lanes rescales the runs' records to their common peak, and stores a quad of the output.
KERNEL(LANES) merge(DISPATCH, SIZE_PARAMETERS, uint count, __global const float4 *restrict records,
                    __global void *restrict output, STRIDES(output)) {
    const uint index = GROUP * LANES + LANE, quads = (channels + 3) / 4, quad = index % quads;
    if (index >= count) return;
    const uint head = index / quads % heads, query = index / quads / heads % queries, batch = index / quads / heads / queries;
    const uint sharing = heads / kv_heads, row_tiles = (queries * sharing + ROWS - 1) / ROWS;
    const uint row = query * sharing + head % sharing, record = ROWS * quads + 4;
    records += ((batch * kv_heads + head / sharing) * runs * row_tiles + row / ROWS) * record;

    float peak = NO_PEAK, total = 0;
    float4 acc = 0;
    for (uint run = 0; run < runs; ++run, records += row_tiles * record) {
        __global const float *own = (__global const float *)(records + ROWS * quads) + row % ROWS;
        const float raised = fmax(peak, own[0]);
        const float4 fades = powers((float4)(peak - raised, own[0] - raised, 0.0f, 0.0f));
        total = total * fades.x + own[ROWS] * fades.y;
        acc = acc * fades.x + records[ROWS * quad + row % ROWS] * fades.y;
        peak = raised;
    }
    // The peak's own probability is 1, so only a query that sees no key has less.
    acc = total < 0.5f ? (float4)0 : acc / total;
    report(status, stage, store_channels(output, LINE(output, batch, query, head), 4 * quad, channels, acc), output_element);
}
