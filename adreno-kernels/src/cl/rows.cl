// What the kernels that pass over whole rows share: sums along a row, and rounding to INT8.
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

// Where a row's first word lies in panels of `words` words. Its next ones are 32 apart.
INLINE uint row_start(uint row, uint words) { return row / 32 * words * 32 + row % 32; }

// Stores a run from `rounded_in_low_byte` as four of a row's words. Returns the sums of its INT8 values.
INLINE float4 store_run(__global uint *row, uint word, float16 rounded) {
    const uint4 packed = low_bytes(rounded.s048c, rounded.s159d, rounded.s26ae, rounded.s37bf);
    __global uint *target = row + word * 32;
    target[0] = packed.x;
    target[32] = packed.y;
    target[64] = packed.z;
    target[96] = packed.w;
    return folded(rounded - ROUNDING);
}

// The counterpart of `load_scales`.
INLINE void store_scale(__global uint *row_scales, uint row, float scale, float sum) {
    row_scales[row / 4 * 8 + row % 4] = as_uint(scale);
    row_scales[row / 4 * 8 + row % 4 + 4] = as_uint(convert_int(sum));
}
