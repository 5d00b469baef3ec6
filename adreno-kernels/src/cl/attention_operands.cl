// Rounds attention's queries, keys and values to INT8, with a scale for each row of each head.
//
// If every query sees every key, the channels are first evened out, in ways that leave the result as it is:
//
//   keys      lose their mean, which shifts all of a query's scores alike
//   keys      are multiplied by a gain for each channel, and queries divided by it, until both reach equally far
//   values    lose their mean, and are divided by how far each channel reaches from it, unless it has a spike
//
// That would let a hidden key reach the result, so under a mask each row is rounded on its own.

// The rows are each column's sum, its least and greatest value, and the sum of its magnitudes' roots.
INLINE float16 surveyed(__global const void *restrict source, uint element, uint at, uint stride, uint rows) {
    float4 sum = 0, least = FLT_MAX, greatest = -FLT_MAX, roots = 0;
#pragma unroll 8
    for (uint row = 0; row < rows; ++row) {
        const float4 v = load_quad(source, element, at + row * stride);
        sum += v;
        least = fmin(least, v);
        greatest = fmax(greatest, v);
        roots += native_sqrt(fabs(v));
    }
    return (float16)(sum, least, greatest, roots);
}

// Surveys runs of SURVEY_ROWS rows. Each element type has its own loop, so that no branch keeps its loads apart.
KERNEL(LANES) survey(DISPATCH, uint rows, uint quads, __global const void *restrict source, uint element,
                     uint source_at, uint stride, __global float4 *restrict runs, uint runs_at) {
    const uint index = GROUP * LANES + LANE, quad = index % quads, run = index / quads;
    if (run * SURVEY_ROWS >= rows) return;
    const uint at = source_at + run * SURVEY_ROWS * stride + quad, own = min(rows - run * SURVEY_ROWS, (uint)SURVEY_ROWS);
    const float16 found = element == F32 ? surveyed(source, F32, at, stride, own) : surveyed(source, F16, at, stride, own);
    runs += runs_at + 4 * run * quads + quad;
    runs[0] = found.lo.lo;
    runs[quads] = found.lo.hi;
    runs[2 * quads] = found.hi.lo;
    runs[3 * quads] = found.hi.hi;
}

// A quad of columns: their means, how far they reach from them, and a typical magnitude that a few huge values hardly move.
typedef struct {
    float4 mean, reach, typical;
} Columns;

INLINE Columns joined_runs(__global const float4 *restrict runs, uint rows, uint quads) {
    float4 sum = 0, least = FLT_MAX, greatest = -FLT_MAX, roots = 0;
#pragma unroll 4
    for (uint run = 0; run < (rows + SURVEY_ROWS - 1) / SURVEY_ROWS; ++run) {
        sum += runs[4 * run * quads];
        least = fmin(least, runs[(4 * run + 1) * quads]);
        greatest = fmax(greatest, runs[(4 * run + 2) * quads]);
        roots += runs[(4 * run + 3) * quads];
    }
    const float4 mean = sum / (float)rows, root = roots / (float)rows;
    const Columns columns = {mean, fmax(greatest - mean, mean - least), root * root};
    return columns;
}

INLINE float4 inverse_scales(float4 scales) { return scales >= FLT_MIN ? 1.0f / scales : (float4)0; }

// A channel of values has a *spike* if it reaches this many times its typical magnitude. Gaussian ones reach 7 times.
// Divided by such a reach, its other values would all round the same way, an error that the guard cannot see. So
// the channel keeps its mean and is divided by this limit, which leaves the spike to its own key's scale.
#define SPIKE 32.0f

// Joins the surveys of the queries, the keys and the values into the summary. `sharing` query heads read each key head.
KERNEL(LANES) summarise(DISPATCH, uint queries, uint keys, uint quads, uint words, uint sharing,
                        __global const float4 *restrict runs, uint keys_at, uint values_at, __global float4 *restrict summary) {
    const uint quad = GROUP * LANES + LANE;
    if (quad >= quads) return;
    float4 query_peak = 0;
    for (uint head = quad / words * sharing; head < (quad / words + 1) * sharing; ++head) {
        const Columns q = joined_runs(runs + head * words + quad % words, queries, sharing * quads);
        query_peak = fmax(query_peak, fabs(q.mean) + q.reach);
    }
    const Columns k = joined_runs(runs + keys_at + quad, keys, quads), v = joined_runs(runs + values_at + quad, keys, quads);
    // A channel that adds the same to all scores gets two gains of zero.
    const float4 key_gain = sqrt(query_peak) * inverse_scales(sqrt(k.reach));
    const float4 limit = SPIKE * v.typical;
    const float4 rows[5] = {k.mean, key_gain, inverse_scales(key_gain), v.reach > limit ? (float4)0 : v.mean, fmin(v.reach, limit)};
    EACH(row, 5) summary[row * quads + quad] = rows[row];
}

INLINE float16 butterflies(float16 v) { return (float16)(v.even + v.odd, v.even - v.odd); }

// Evens out 64 channels, and rotates them by a Hadamard matrix. A rotation of both queries and keys keeps
// their dot products, and spreads a large channel over all 64. The signs keep equal channels from piling up in one.
INLINE void rotate_channels(__private float16 *runs, __global const void *restrict source, uint element, uint at,
                            __global const float4 *restrict summary, uint mean_at, uint gain_at) {
    const float4 signs = (float4)(0.125f, 0.125f, 0.125f, -0.125f);
    float16 v[4];
    EACH(run, 4) {
        v[run] = load_run(source, element, at + 4 * run);
        if (mean_at != NONE) v[run] -= load_floats(summary + mean_at + 4 * run);
        if (gain_at != NONE) v[run] *= load_floats(summary + gain_at + 4 * run);
        v[run] = butterflies(butterflies(butterflies(butterflies(v[run] * (float16)(signs, signs, signs, -signs)))));
    }
    runs[0] = (v[0] + v[1]) + (v[2] - v[3]);
    runs[1] = (v[0] - v[1]) + (v[2] + v[3]);
    runs[2] = (v[0] + v[1]) - (v[2] - v[3]);
    runs[3] = (v[0] - v[1]) - (v[2] + v[3]);
}

// Stores each head of the queries or the keys as panels. A lane takes a row, and a group 64. `mean_at` and
// `gain_at` are rows of the summary, or NONE, in which `sharing` heads have the same columns. Padding is zero.
KERNEL(LANES) quantise_heads(DISPATCH, uint rows, uint heads, uint words, __global uint *restrict panels, __global uint *restrict row_scales,
                             __global const void *restrict source, uint element, uint source_at, uint stride,
                             __global const float4 *restrict summary, uint mean_at, uint gain_at, uint sharing) {
    const uint head = GROUP % heads, row = GROUP / heads * LANES + LANE;
    const uint stored = head * ((rows + LANES - 1) / LANES * LANES) + row;
    source_at += min(row, rows - 1) * stride + head * words;
    summary += head / sharing * words;
    float16 runs[4];

    // Zero times a value that is not finite is a NaN, which stays.
    float4 peak = 0, poison = 0;
    for (uint word = 0; word < words; word += 16) {
        rotate_channels(runs, source, element, source_at + word, summary + word, mean_at, gain_at);
        EACH(run, 4) {
            peak = fmax(peak, folded_peak(fabs(runs[run])));
            poison += folded(runs[run] * 0.0f);
        }
    }
    const float scale = peak_of(peak) / 127.0f, inverse = row < rows ? inverse_scale(scale) : 0.0f;

    float4 sum = 0;
    panels += row_start(stored, words);
    for (uint word = 0; word < words; word += 16) {
        rotate_channels(runs, source, element, source_at + word, summary + word, mean_at, gain_at);
        EACH(run, 4) sum += store_run(panels, word + 4 * run, rounded_in_low_byte(runs[run] * inverse));
    }
    store_scale(row_scales, stored, scale, sum_of(sum));
    report(status, stage, magnitude(poison), F32);
}

#define VALUE_PARAMETERS                                                                                                   \
    __global const void *restrict source, uint element, uint source_at, uint stride, __global const float4 *restrict summary, \
        uint mean_at, uint reach_at
#define VALUE_ARGUMENTS source, element, source_at, stride, summary, mean_at, reach_at

INLINE float4 evened_values(uint key, uint quad, VALUE_PARAMETERS) {
    const float4 v = load_quad(source, element, source_at + key * stride + quad);
    if (mean_at == NONE) return v;
    return (v - summary[mean_at + quad]) * native_recip(fmax(summary[reach_at + quad], FLT_MIN));
}

// Rounding changes a key's values by 3% if their peak is this many times their mean magnitude. Gaussian ones are at 3.5.
#define COARSE 15.0f

// Stores a block of 64 keys' values as panels of channels, whose words run along the keys. Beside them, each
// quad of keys gets what is added to their scores, and the inverses of their scales: see `softmax.cl`.
// An inverse is negated if the values are coarse, and have not lost their mean.
// `last_key_bonus` is log2 of the number of keys that the last one stands for.
//
// It also empties the first `lists` lists of queries to be redone, since it runs before they are filled.
KERNEL(LANES) quantise_values(DISPATCH, uint keys, uint heads, uint words, __global uint4 *restrict panels,
                              __global float *restrict value_scales, VALUE_PARAMETERS, float last_key_bonus, uint lists,
                              __global uint *restrict redone) {
    __local float inverses[LANES];
    const uint head = GROUP % heads, block = GROUP / heads, blocks = (keys + LANES - 1) / LANES;
    const uint key = block * LANES + LANE;
    for (uint list = GROUP * LANES + LANE; list < lists; list += heads * blocks * LANES) redone[list] = 0;

    float4 peak = 0, sum = 0, nonzero = 0, poison = 0;
#pragma unroll 4
    for (uint quad = head * words; quad < (head + 1) * words; ++quad) {
        const float4 v = evened_values(min(key, keys - 1), quad, VALUE_ARGUMENTS);
        peak = fmax(peak, fabs(v));
        sum += fabs(v);
        nonzero += v != 0.0f ? (float4)1 : (float4)0;
        poison += v * 0.0f;
    }
    // The floor is FP16's least value.
    const float scale = fmax(peak_of(peak) / 127.0f, 0x1p-24f);
    const uint stored = head * blocks * LANES + key;
    value_scales += stored / 4 * 8 + stored % 4;
    value_scales[0] = key < keys ? log2(scale) + (key + 1 == keys ? last_key_bonus : 0.0f) : HIDDEN;
    inverses[LANE] = 1.0f / scale;
    const bool is_coarse = mean_at == NONE && peak_of(peak) * sum_of(nonzero) > COARSE * sum_of(sum);
    value_scales[4] = is_coarse ? -inverses[LANE] : inverses[LANE];
    report(status, stage, magnitude(poison), F32);
    barrier(CLK_LOCAL_MEM_FENCE);

    for (uint index = LANE; index < 16 * words; index += LANES) {
        const uint word = index / words, quad = head * words + index % words;
        float4 rows[4];
        EACH(i, 4) rows[i] = evened_values(min(block * LANES + 4 * word + i, keys - 1), quad, VALUE_ARGUMENTS) * inverses[4 * word + i];
        const float16 tile = rounded_in_low_byte((float16)(rows[0], rows[1], rows[2], rows[3]));
        panels[quad_start(quad, 16 * blocks) + (16 * block + word) * WORD_STRIDE] = low_bytes(tile.lo.lo, tile.lo.hi, tile.hi.lo, tile.hi.hi);
    }
}
