// Finds a row's outliers, for `quantise`.
//
// One large value would make a row's scale too coarse for all its others. So a row may list up to `most`
// values that lie beyond its INT8 range. They saturate in the panel, the list holds what that cut off, and
// the GEMM adds it in FP32. The range is then set by the largest value that cannot be listed:
//
//   if the peak stands out from the row's typical values:
//       count the magnitudes in bins of half an octave, from the peak down
//       range = a little over the top of the bin in which the count passes `most`
//
// Each lane lists its own outliers, after those of the lanes before it, so the order is always the same.

// 32 octaves. As an integer, a float falls by 2^23 in each.
#define BINS 64
#define BIN_SHIFT 22
// With HEADROOM, the tail of ordinary values stays in range and the list short. If the bin above is empty there
// is no tail, and SLACK only covers a pass that rounds a value differently.
#define HEADROOM 1.5f
#define SLACK 1.01f

// `sum_of_peaks` is over groups of 8 values. The peak of a Gaussian row, or of its GELU, is 2 to 3 times their mean.
// Outliers that fit the list lift that mean by a quarter of the peak at most, once six are left out for a narrow
// row's sake.
INLINE bool stands_out(float peak, float sum_of_peaks, uint groups) { return 3.5f * (sum_of_peaks - 6.0f * peak) < groups * peak; }

// `bins` are one row's, which lie 8 apart.
INLINE void count_value(volatile __local uint *bins, float peak, float v) {
    atomic_inc(bins + 8 * min(sub_sat(as_uint(peak), as_uint(fabs(v))) >> BIN_SHIFT, BINS - 1u));
}

INLINE void count_run(volatile __local uint *bins, float peak, float16 v) {
    const float4 quads[4] = {v.lo.lo, v.lo.hi, v.hi.lo, v.hi.hi};
    EACH(i, 4) {
        count_value(bins, peak, quads[i].x);
        count_value(bins, peak, quads[i].y);
        count_value(bins, peak, quads[i].z);
        count_value(bins, peak, quads[i].w);
    }
}

// At most `most` of the counted values are beyond it.
INLINE float range_of(volatile __local uint *bins, float peak, uint most) {
    uint bin = 0;
    for (uint count = bins[0]; count <= most && bin < BINS - 1; count += bins[8 * bin]) ++bin;
    const bool has_tail = bin > 0 && bins[8 * (bin - 1)] > 0;
    return fmin(peak, (has_tail ? HEADROOM : SLACK) * as_float(sub_sat(as_uint(peak), bin << BIN_SHIFT)));
}

INLINE float4 count_beyond(float range, float16 v) { return folded(select((float16)0, (float16)1, fabs(v) > range)); }

// `entry` moves along one row's list: see `outlier_list`.
INLINE __global uint *list_value(__global uint *entry, float range, uint column, float v, float cut_off) {
    if (!(fabs(v) > range)) return entry;
    entry[0] = column;
    entry[4] = as_uint(cut_off);
    return entry + 8;
}

INLINE __global uint *list_run(__global uint *entry, float range, uint column, float16 v, float16 cut_off) {
    const float4 quads[4] = {v.lo.lo, v.lo.hi, v.hi.lo, v.hi.hi};
    const float4 cuts[4] = {cut_off.lo.lo, cut_off.lo.hi, cut_off.hi.lo, cut_off.hi.hi};
    EACH(i, 4) {
        entry = list_value(entry, range, column + 4 * i, quads[i].x, cuts[i].x);
        entry = list_value(entry, range, column + 4 * i + 1, quads[i].y, cuts[i].y);
        entry = list_value(entry, range, column + 4 * i + 2, quads[i].z, cuts[i].z);
        entry = list_value(entry, range, column + 4 * i + 3, quads[i].w, cuts[i].w);
    }
    return entry;
}
