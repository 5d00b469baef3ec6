// Pool, unpool and select, on any strides, and the indices of `attention_lists.cl`.

// Each of `count` lanes takes a quad of channels of one head, in all the tokens of one group.
#define PLACE_PARAMETERS GROUPS_PARAMETERS, uint count, uint tokens, uint groups, uint heads, uint channels
#define TAKE_PLACE                                                                                     \
    const uint number = GROUP * LANES + LANE, quads = (channels + 3) / 4, channel = number % quads * 4; \
    const uint head = number / quads % heads, row = number / quads / heads, batch = row / groups;      \
    if (number >= count) return;                                                                       \
    const Span span = whole_group(GROUPS, tokens, row % groups)
#define LOAD(name, token) load_channels(name, LINE(name, batch, token, head), channel, channels)
#define STORE(token, v) store_channels(output, LINE(output, batch, token, head), channel, channels, v)

KERNEL(LANES) pool(DISPATCH, PLACE_PARAMETERS, __global const void *restrict input, STRIDES(input),
                   __global void *restrict output, STRIDES(output)) {
    TAKE_PLACE;
    float4 sum = 0;
    uint largest = 0;
    for (uint token = span.first; token < span.end; ++token) {
        const float4 v = LOAD(input, token);
        largest = max(largest, magnitude(v));
        sum += v;
    }
    STORE(span.group, sum / (float)(span.end - span.first));
    report(status, stage, largest, F16);
}

// The output may replace the input.
KERNEL(LANES) unpool(DISPATCH, PLACE_PARAMETERS, __global const void *input, STRIDES(input), __global const void *gate,
                     STRIDES(gate), __global const void *pooled, STRIDES(pooled), __global void *output, STRIDES(output)) {
    TAKE_PLACE;
    const float4 mean = LOAD(pooled, span.group);
    uint largest = magnitude(mean);
    for (uint token = span.first; token < span.end; ++token) {
        const float4 v = LOAD(input, token), factor = LOAD(gate, token);
        largest = max(max(largest, STORE(token, mad(factor, mean, v))), max(magnitude(v), magnitude(factor)));
    }
    report(status, stage, largest, F16);
}

// A selection takes a strip of queries at a time. A *row* is one query of one head of one batch, and the strip's rows are
// in the order of batch, head and query.
#define STRIP_PARAMETERS uint first_query, uint queries, uint keys, uint heads

// Leaves each row's dot products in `ranks`, as integers in the same order. A work-group takes ROWS rows, and a lane one key.
KERNEL(LANES) score_keys(DISPATCH, STRIP_PARAMETERS, uint sharing, uint channels, __global const void *restrict q, STRIDES(q),
                         __global const void *restrict k, STRIDES(k), __global uint *restrict ranks) {
    __local float4 staged[ROWS * WIDEST_HEAD / 4];
    const uint blocks = (keys + LANES - 1) / LANES, tiles = (queries + ROWS - 1) / ROWS, quads = (channels + 3) / 4;
    const uint key = GROUP % blocks * LANES + LANE, first = GROUP / blocks % tiles * ROWS;
    const uint head = GROUP / blocks / tiles % heads, batch = GROUP / blocks / tiles / heads;
    uint largest = 0;
    for (uint place = LANE; place < ROWS * quads; place += LANES) {
        const uint query = first_query + min(first + place % ROWS, queries - 1);
        const float4 v = load_channels(q, LINE(q, batch, query, head), place / ROWS * 4, channels);
        largest = max(largest, magnitude(v));
        staged[place] = v;
    }
    barrier(CLK_LOCAL_MEM_FENCE);

    float sums[ROWS];
    EACH(row, ROWS) sums[row] = 0;
    for (uint quad = 0; quad < quads; ++quad) {
        const float4 own = load_channels(k, LINE(k, batch, min(key, keys - 1), head / sharing), 4 * quad, channels);
        largest = max(largest, magnitude(own));
        EACH(row, ROWS) {
            const float4 v = staged[ROWS * quad + row];
            sums[row] = mad(v.w, own.w, mad(v.z, own.z, mad(v.y, own.y, mad(v.x, own.x, sums[row]))));
        }
    }
    EACH(row, ROWS) {
        // Both zeros get one rank.
        const uint size = as_uint(fabs(sums[row])), rank = sums[row] < 0.0f ? 0x80000000u - size : 0x80000000u + size;
        if (key < keys && first + row < queries) ranks[((batch * heads + head) * queries + first + row) * keys + key] = rank;
    }
    report(status, stage, largest, F16);
}

// A key's rank, and then its earliness in 16 bits, make a number of 12 hexadecimal digits that no other key has.
#define DIGITS 12
INLINE uint earliness(uint key) { return 0xffff - key; }

// A work-group flags the best `count` keys of one row. It finds the number of the last of them a digit at a time,
// by counting how often each next digit occurs among the keys that match so far.
KERNEL(LANES) flag_best(DISPATCH, STRIP_PARAMETERS, uint count, __global const uint *restrict ranks,
                        __global void *restrict output, STRIDES(output)) {
    __local uint bins[DIGITS * 16];
    for (uint bin = LANE; bin < DIGITS * 16; bin += LANES) bins[bin] = 0;
    barrier(CLK_LOCAL_MEM_FENCE);
    ranks += GROUP * keys;
    uint last_rank = 0, last_earliness = 0, wanted = count;
    for (uint digit = 0; digit < DIGITS; ++digit) {
        const bool is_rank = digit < 8;
        const uint shift = (is_rank ? 28 : 44) - 4 * digit;
        for (uint key = LANE; key < keys; key += LANES) {
            const uint rank = ranks[key], rest = (is_rank ? rank ^ last_rank : earliness(key) ^ last_earliness) >> shift;
            if (rest < 16 && (is_rank || rank == last_rank)) atomic_inc(bins + 16 * digit + rest);
        }
        barrier(CLK_LOCAL_MEM_FENCE);
        uint found = 15;
        for (; bins[16 * digit + found] < wanted; --found) wanted -= bins[16 * digit + found];
        last_rank += is_rank ? found << shift : 0;
        last_earliness += is_rank ? 0 : found << shift;
    }
    const Line line = LINE(output, GROUP / queries / heads, first_query + GROUP % queries, GROUP / queries % heads);
    for (uint key = LANE; key < keys; key += LANES) {
        const bool is_chosen = ranks[key] == last_rank ? earliness(key) >= last_earliness : ranks[key] > last_rank;
        store_value(output, line.element, line.at + key * line.stride, is_chosen ? 1.0f : 0.0f);
    }
}

// A work-group writes the index of one list, which has `room` words. Each head has `lists`, from `first_list` on. A lane
// takes some adjacent groups: it counts their entries, and writes them after those of the earlier lanes.
KERNEL(LANES) gather_keys(DISPATCH, GROUPS_PARAMETERS, uint keys, uint groups, uint first_list, uint lists,
                          __global const void *restrict flags, STRIDES(flags), __global uint *restrict indices, uint room) {
    __local uint counts[LANES];
    const Line line = LINE(flags, 0, first_list + GROUP % lists, GROUP / lists);
    const uint each = (groups + LANES - 1) / LANES, end = min(groups, (LANE + 1) * each);
#define EACH_LISTED(group) \
    for (uint group = LANE * each; group < end; ++group) if (load_value(flags, line.element, line.at + group * line.stride) > 0.5f)
    uint own = 0;
    EACH_LISTED(group) {
        const Span span = whole_group(GROUPS, keys, group);
        own += (span.end + 3) / 4 - span.first / 4;
    }
    counts[LANE] = own;
    barrier(CLK_LOCAL_MEM_FENCE);

    uint place = 0, all = 0;
    for (uint lane = 0; lane < LANES; ++lane) {
        place += lane < LANE ? counts[lane] : 0;
        all += counts[lane];
    }
    __global uint *index = indices + GROUP * room, *entries = index + ENTRIES;
    const uint blocks = (all + ENTRIES - 1) / ENTRIES;
    EACH_LISTED(group) {
        const Span span = whole_group(GROUPS, keys, group);
        for (uint key = span.first / 4 * 4; key < span.end; key += 4)
            entries[place++] = 4 * key + (1u << min(span.end - key, 4u)) - (1u << sub_sat(span.first, key));
    }
    // The first block's keys are fetched even if there is none.
    if (all + LANE < max(blocks, 1u) * ENTRIES) entries[all + LANE] = 0;
    if (LANE == 0) *index = blocks;
}
