// Kernels that pass over whole rows or columns: norms, rotation, statistics and quantisation.
// A group of the row kernels takes 8 rows with 8 lanes each, so that both its reads of a row and its
// writes to a panel are contiguous. Later passes over a row find it in the cache.

#define LANES 64
#define ROW (LANE % 8)
#define PART (LANE / 8)
// A lane takes a run of four words at a time, so that their loads are in flight together.
#define EACH_RUN(word, words) _Pragma("unroll 2") for (uint word = 4 * PART; word < (words); word += 32)
#define EACH_RARE_RUN(word, words) _Pragma("unroll 1") for (uint word = 4 * PART; word < (words); word += 32)

INLINE float16 load_floats(__global const float4 *at) { return (float16)(at[0], at[1], at[2], at[3]); }

INLINE float16 load_run(__global const void *tensor, uint element, uint quad) {
    if (element == F32) return load_floats((__global const float4 *)tensor + quad);
    tensor = (__global const uint2 *)tensor + quad;
    return (float16)(load_halves(tensor, 0), load_halves(tensor, 1), load_halves(tensor, 2), load_halves(tensor, 3));
}

INLINE float4 folded(float16 v) { return (v.lo.lo + v.lo.hi) + (v.hi.lo + v.hi.hi); }
INLINE float4 folded_peak(float16 v) { return fmax(fmax(v.lo.lo, v.lo.hi), fmax(v.hi.lo, v.hi.hi)); }
INLINE float sum_of(float4 v) { return (v.x + v.y) + (v.z + v.w); }
INLINE float peak_of(float4 v) { return fmax(fmax(v.x, v.y), fmax(v.z, v.w)); }

// Gives each lane the values of the 8 lanes of its row. Each call needs its own `shared`.
INLINE float8 exchange(__local float *shared, float value) {
    shared[LANE] = value;
    barrier(CLK_LOCAL_MEM_FENCE);
    shared += ROW;
    return (float8)(shared[0], shared[8], shared[16], shared[24], shared[32], shared[40], shared[48], shared[56]);
}

INLINE float row_sum(__local float *shared, float4 partial) {
    const float8 parts = exchange(shared, sum_of(partial));
    return sum_of(parts.lo + parts.hi);
}

INLINE float inverse_scale(float scale) { return scale >= FLT_MIN ? 1.0f / scale : 0.0f; }

// 1.5 * 2^23, where floats are one apart: adding it rounds to nearest even, into the low byte.
#define ROUNDING 12582912.0f
INLINE float16 rounded_in_low_byte(float16 v) { return fmin(fmax(v, -127.0f), 127.0f) + ROUNDING; }

INLINE uint low_byte_word(float a, float b, float c, float d) {
    return (as_uint(a) & 0xff) | (as_uint(b) & 0xff) << 8 | (as_uint(c) & 0xff) << 16 | as_uint(d) << 24;
}

// Word i holds the low bytes of a[i], b[i], c[i] and d[i].
INLINE uint4 low_bytes(float4 a, float4 b, float4 c, float4 d) {
    return (uint4)(low_byte_word(a.x, b.x, c.x, d.x), low_byte_word(a.y, b.y, c.y, d.y),
                   low_byte_word(a.z, b.z, c.z, d.z), low_byte_word(a.w, b.w, c.w, d.w));
}

// RMS norm with a gain over whole rows; then, if `head_words` is not 0, RoPE on adjacent pairs, from a
// table that repeats after `rope_rows`. The target may be the source.
KERNEL(LANES) normalise(DISPATCH, uint rows, uint words,
                        __global const void *source, uint source_element, uint source_at, uint source_stride,
                        __global const float4 *restrict gains, uint gain_at, float eps,
                        __global const float4 *restrict rope, uint rope_at, uint rope_stride, uint rope_rows, uint head_words,
                        __global void *target, uint element, uint target_at, uint stride) {
    __local float shared[LANES];
    const uint row = GROUP * 8 + ROW, own_words = row < rows ? words : 0;
    source_at += row * source_stride;
    rope_at += row % rope_rows * rope_stride;
    float4 squares = 0;
    EACH_RUN(word, own_words) {
        const float16 v = load_run(source, source_element, source_at + word);
        squares += folded(v * v);
    }
    const float square_sum = row_sum(shared, squares), spread = rsqrt(square_sum / (4 * words) + eps);
    uint largest = magnitude(square_sum * 0.0f);
    EACH_RUN(word, own_words) {
        const uint at = target_at + row * stride + word;
        float16 v = load_run(source, source_element, source_at + word) * spread * load_floats(gains + gain_at + word);
        if (head_words > 0) {
            const float16 rotation = load_floats(rope + rope_at + word % head_words);
            const float8 even = mad(-v.odd, rotation.odd, v.even * rotation.even), odd = mad(v.even, rotation.odd, v.odd * rotation.even);
            v.even = even;
            v.odd = odd;
        }
        largest = max(largest, store_quad(target, element, at, v.lo.lo));
        largest = max(largest, store_quad(target, element, at + 1, v.lo.hi));
        largest = max(largest, store_quad(target, element, at + 2, v.hi.lo));
        largest = max(largest, store_quad(target, element, at + 3, v.hi.hi));
    }
    report(status, stage, largest, element);
}

// The sum, least and greatest value of each column over runs of SURVEY_ROWS rows.
KERNEL(LANES) survey(DISPATCH, uint rows, uint quads, __global const void *restrict source, uint element,
                     uint source_at, uint stride, __global float4 *restrict runs) {
    const uint index = GROUP * LANES + LANE, quad = index % quads, run = index / quads;
    if (run * SURVEY_ROWS >= rows) return;
    const uint end = min(rows, (run + 1) * SURVEY_ROWS);
    float4 sum = 0, least = FLT_MAX, greatest = -FLT_MAX;
#pragma unroll 4
    for (uint row = run * SURVEY_ROWS; row < end; ++row) {
        const float4 v = load_quad(source, element, source_at + row * stride + quad);
        sum += v;
        least = fmin(least, v);
        greatest = fmax(greatest, v);
    }
    runs += 3 * run * quads + quad;
    runs[0] = sum;
    runs[quads] = least;
    runs[2 * quads] = greatest;
}

// Joins the runs into three rows: each column's mean, the middle of its range, and its INT8 scale.
KERNEL(LANES) summarise(DISPATCH, uint rows, uint quads, __global const float4 *restrict runs,
                        __global float4 *restrict summary) {
    const uint quad = GROUP * LANES + LANE;
    if (quad >= quads) return;
    const uint count = (rows + SURVEY_ROWS - 1) / SURVEY_ROWS;
    float4 sum = 0, least = FLT_MAX, greatest = -FLT_MAX;
#pragma unroll 4
    for (uint run = 0; run < count; ++run) {
        sum += runs[3 * run * quads + quad];
        least = fmin(least, runs[(3 * run + 1) * quads + quad]);
        greatest = fmax(greatest, runs[(3 * run + 2) * quads + quad]);
    }
    summary[quad] = sum / (float)rows;
    summary[quads + quad] = 0.5f * (least + greatest);
    summary[2 * quads + quad] = (greatest - least) / 254.0f;
    if (!within(sum, FLT_MAX)) atomic_min(status, stage);
}

// Stores attention's values as panels of channels whose words run along the keys.
KERNEL(LANES) transpose_values(DISPATCH, uint keys, uint words, uint quads, __global const void *restrict source,
                               uint element, uint source_at, uint stride, __global const float4 *restrict summary,
                               __global uint4 *restrict panels) {
    const uint index = GROUP * LANES + LANE, quad = index % quads, word = index / quads;
    if (word >= words) return;
    const float4 middle = summary[quads + quad], scale = summary[2 * quads + quad];
    const float4 inverse = (float4)(inverse_scale(scale.x), inverse_scale(scale.y), inverse_scale(scale.z), inverse_scale(scale.w));
    float4 rows[4];
#pragma unroll
    for (uint key = 0; key < 4; ++key) rows[key] = load_quad(source, element, source_at + min(4 * word + key, keys - 1) * stride + quad);
    const float16 tile = rounded_in_low_byte(((float16)(rows[0], rows[1], rows[2], rows[3]) - in_each_row(middle)) * in_each_row(inverse));
    panels[quad_start(quad, words) + word * WORD_STRIDE] = low_bytes(tile.lo.lo, tile.lo.hi, tile.hi.lo, tile.hi.hi);
}
