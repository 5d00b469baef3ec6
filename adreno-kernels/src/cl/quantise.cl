// Rounds rows to INT8, after the norm that is fused with that.

#define PLAIN 0
#define RMS_NORM 1
#define LAYER_NORM 2

// A norm's factor is `base` plus its gain. Either vector may be missing.
#define VECTOR_PARAMETERS \
    __global const float4 *restrict gains, uint gain_at, __global const float4 *restrict biases, uint bias_at, float base
#define VECTOR_ARGUMENTS gains, gain_at, biases, bias_at, base

typedef struct {
    uint kind;
    float mean, spread;
} Transform;

INLINE float16 transformed(float16 v, uint word, Transform t, VECTOR_PARAMETERS) {
    if (t.kind == PLAIN) return v;
    float16 gain = 0, bias = 0;
    if (bias_at != NONE) bias = load_floats(biases + bias_at + word);
    if (gain_at != NONE) gain = load_floats(gains + gain_at + word);
    return mad((v - t.mean) * t.spread, base + gain, bias);
}

#define RUN_AT(word) transformed(load_run(source, element, at + word), word, t, VECTOR_ARGUMENTS)

// A calibrated scale that is this many times a row's own was set by outliers, and gives way.
#define TOO_COARSE 8.0f

// Transforms each row and stores it as INT8 panels with one scale: its range over 127, or
// `calibrated[scale_at]`. The range is the peak, unless the row lists outliers, for which it has room if
// `most_outliers` is not 0. The peak must fit the element type `peak_element`. Padding is zero.
KERNEL(LANES) quantise(DISPATCH, uint rows, uint words,
                       __global const void *restrict source, uint element, uint source_at, uint stride,
                       uint kind, VECTOR_PARAMETERS, float eps, __global const float *restrict calibrated,
                       uint scale_at, uint peak_element, __global uint *restrict panels,
                       __global uint *restrict row_scales, uint outliers_at, uint most_outliers) {
    __local float shared[6][LANES];
    __local uint bins[8 * BINS];
    if (most_outliers > 0) EACH(i, 8 * BINS / LANES) bins[i * LANES + LANE] = 0;
    const uint row = GROUP * 8 + ROW, at = source_at + min(row, rows - 1) * stride;
    Transform t = {kind, 0.0f, 0.0f};

    // A pass that this kind of transform does not need runs over no words, so no barrier is in a branch.
    const uint centred_words = kind == LAYER_NORM ? words : 0, normed_words = kind >= RMS_NORM ? words : 0;
    float4 sum = 0, squares = 0;
    EACH_RUN(word, centred_words) sum += folded(load_run(source, element, at + word));
    t.mean = row_sum(shared[0], sum) / (4 * words);
    EACH_RUN(word, normed_words) {
        const float16 v = load_run(source, element, at + word) - t.mean;
        squares += folded(v * v);
    }
    const float square_sum = row_sum(shared[1], squares);
    t.spread = rsqrt(square_sum / (4 * words) + eps);

    float peak = 0, sum_of_peaks = 0;
    EACH_RUN(word, words) {
        const float4 quad_peaks = folded_peak(fabs(RUN_AT(word)));
        const float2 group_peaks = fmax(quad_peaks.lo, quad_peaks.hi);
        peak = fmax(peak, fmax(group_peaks.x, group_peaks.y));
        sum_of_peaks += group_peaks.x + group_peaks.y;
    }
    const float8 peaks = exchange(shared[2], peak), sums = exchange(shared[3], sum_of_peaks);
    const float row_peak = peak_of(fmax(peaks.lo, peaks.hi));

    const bool is_counted = most_outliers > 0 && row < rows && stands_out(row_peak, sum_of(sums.lo + sums.hi), words / 2);
    if (is_counted) EACH_RARE_RUN(word, words) count_run(bins + ROW, row_peak, RUN_AT(word));
    barrier(CLK_LOCAL_MEM_FENCE);
    const float range = is_counted ? range_of(bins + ROW, row_peak, most_outliers) : row_peak;
    const bool has_outliers = range < row_peak;
    float scale = range / 127.0f;
    if (scale_at != NONE && calibrated[scale_at] <= TOO_COARSE * scale) scale = calibrated[scale_at];
    const float inverse = row < rows ? inverse_scale(scale) : 0.0f;

    panels += row_start(row, words);
    // A row has at most 2^16 values, so floats hold their sum exactly. Zero times a value that is not
    // finite is a NaN, which stays.
    float4 quantised_sum = 0, outliers = 0, poison = square_sum * 0.0f;
    EACH_RUN(word, words) {
        const float16 v = RUN_AT(word);
        poison += folded(v * 0.0f);
        quantised_sum += store_run(panels, word, rounded_in_low_byte(v * inverse));
        if (has_outliers) outliers += count_beyond(range, v);
    }
    const float total = row_sum(shared[4], quantised_sum);
    if (PART == 0) store_scale(row_scales, row, scale, total);
    report(status, stage, magnitude(poison + row_peak), peak_element);

    const float8 counts = exchange(shared[5], sum_of(outliers));
    if (most_outliers == 0) return;
    __global uint *list = row_scales + 4 * outlier_list(outliers_at, most_outliers, row / 4) + row % 4;
    if (PART == 0) *list = convert_uint(sum_of(counts.lo + counts.hi));
    if (sum_of(outliers) == 0) return;
    const float8 earlier = select((float8)0, counts, (uint8)(0, 1, 2, 3, 4, 5, 6, 7) < PART);
    list += 4 + 8 * convert_uint(sum_of(earlier.lo + earlier.hi));
    EACH_RARE_RUN(word, words) {
        const float16 v = RUN_AT(word);
        if (peak_of(folded_peak(fabs(v))) > range)
            list = list_run(list, range, 4 * word, v, v - (rounded_in_low_byte(v * inverse) - ROUNDING) * scale);
    }
}
