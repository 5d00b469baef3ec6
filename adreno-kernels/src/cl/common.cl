// Every rounding is spelt out, so that all variants of a kernel give the same bits.
#pragma OPENCL FP_CONTRACT OFF

#define INLINE static inline __attribute__((always_inline))
#define KERNEL(lanes) __kernel __attribute__((reqd_work_group_size(lanes, 1, 1))) void

// Every kernel starts with these. A long dispatch is cut into slices that differ in `first_group`.
// A kernel that meets a value which is not finite lowers `*status` to its `stage`.
#define DISPATCH uint first_group, uint stage, volatile __global uint *status
#define GROUP (first_group + (uint)get_group_id(0))
#define LANE ((uint)get_local_id(0))

// Lanes form a grid `width` wide. Neighbours share an operand, which halves local-memory cycles.
INLINE uint lane_x(uint width) { return LANE / 2 % width; }
INLINE uint lane_y(uint width) { return LANE % 2 + LANE / (2 * width) * 2; }

#define NONE 0xffffffffu
#define F16 0
#define F32 1
#define BF16 2
#define F16_MAX 65504.0f
// All that is larger rounds to F16_MAX or beyond.
#define F16_SAFE 65488.0f

// A quad is four neighbours: four rows, four columns, or four values of a row.
// A word is the four INT8 values that one dot product takes from a row.
// INT8 matrices are panels of 32 rows, stored [panel][word][row]: the order of the weight tiles.
// This is the index, in uint4, of a quad's first words. Its next words are WORD_STRIDE further on.
#define WORD_STRIDE 8
INLINE uint quad_start(uint quad, uint words) { return quad / 8 * words * WORD_STRIDE + quad % 8; }

// With a signed index, apart from the base, compilers fold the offset into the load.
#define WORDS(base, word) (base)[(int)(word) * WORD_STRIDE]

// A parameter that is only read, a uint4 at a time. With USE_IMAGES it is an image over the same buffer, which
// an Adreno reads through its texture cache. An image has no address, so offsets go into the index.
#ifdef USE_IMAGES
#define TEXELS __read_only image1d_buffer_t
#define TEXEL(texels, index) read_imageui(texels, (int)(index))
#else
#define TEXELS __global const uint4 *restrict
#define TEXEL(texels, index) (texels)[index]
#endif

// A 16-vector is a tile of 4 x 4, row-major.
INLINE float16 in_each_row(float4 v) { return (float16)(v, v, v, v); }
INLINE float16 in_each_column(float4 v) { return (float16)(v.xxxx, v.yyyy, v.zzzz, v.wwww); }
// The sum and the peak of each column.
INLINE float4 folded(float16 v) { return (v.lo.lo + v.lo.hi) + (v.hi.lo + v.hi.hi); }
INLINE float4 folded_peak(float16 v) { return fmax(fmax(v.lo.lo, v.lo.hi), fmax(v.hi.lo, v.hi.hi)); }

INLINE bool within(float4 v, float limit) { return all(fabs(v) <= limit); }

// Powers of two, and FP16 in memory.
#ifdef __NV_CL_C_VERSION
// NVIDIA's own functions move one half at a time, and spend three more instructions on denormal powers.
INLINE float power(float x) {
    __asm__("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
    return x;
}
INLINE float4 powers(float4 x) { return (float4)(power(x.x), power(x.y), power(x.z), power(x.w)); }
INLINE float16 tile_powers(float16 x) { return (float16)(powers(x.lo.lo), powers(x.lo.hi), powers(x.hi.lo), powers(x.hi.hi)); }
INLINE float2 widened(uint pair) {
    float low, high;
    __asm__("{ .reg .b16 l, h; mov.b32 {l, h}, %2; cvt.f32.f16 %0, l; cvt.f32.f16 %1, h; }" : "=f"(low), "=f"(high) : "r"(pair));
    return (float2)(low, high);
}
INLINE uint narrowed(float low, float high) {
    uint pair;
    __asm__("{ .reg .b16 l, h; cvt.rn.f16.f32 l, %1; cvt.rn.f16.f32 h, %2; mov.b32 %0, {l, h}; }" : "=r"(pair) : "f"(low), "f"(high));
    return pair;
}
INLINE float4 load_halves(__global const void *tensor, uint quad) {
    const uint2 pairs = ((__global const uint2 *)tensor)[quad];
    return (float4)(widened(pairs.x), widened(pairs.y));
}
INLINE void store_halves(__global void *tensor, uint quad, float4 v) {
    ((__global uint2 *)tensor)[quad] = (uint2)(narrowed(v.x, v.y), narrowed(v.z, v.w));
}
#else
INLINE float4 powers(float4 x) { return native_exp2(x); }
INLINE float16 tile_powers(float16 x) { return native_exp2(x); }
INLINE float4 load_halves(__global const void *tensor, uint quad) { return vloada_half4(quad, (__global const half *)tensor); }
INLINE void store_halves(__global void *tensor, uint quad, float4 v) { vstorea_half4_rte(v, quad, (__global half *)tensor); }
#endif

// Tensors are addressed in quads.
INLINE float4 load_quad(__global const void *tensor, uint element, uint quad) {
    if (element == F32) return ((__global const float4 *)tensor)[quad];
    return load_halves(tensor, quad);
}

// The bits of the largest magnitude. As integers they keep their order, and a NaN is above them all.
INLINE uint magnitude(float4 v) {
    const uint4 bits = as_uint4(fabs(v));
    return max(max(bits.x, bits.y), max(bits.z, bits.w));
}

// Returns the values' magnitude.
INLINE uint store_quad(__global void *tensor, uint element, uint quad, float4 v) {
    if (element == F32) ((__global float4 *)tensor)[quad] = v;
    else store_halves(tensor, quad, v);
    return magnitude(v);
}

// The stages of a program are even and have their top bit set.
INLINE uint is_in_program(uint stage) { return stage >> 31; }

// Lowers the status unless `element` can hold the magnitude `largest`. In a program,
// a finite value that rounds to FP16's limit gives the stage plus one.
INLINE void report(volatile __global uint *status, uint stage, uint largest, uint element) {
    const uint in_program = is_in_program(stage), finite = as_uint(FLT_MAX);
    const uint limit = element == F16 ? as_uint(in_program ? F16_SAFE : F16_MAX) : element == F32 ? finite : 0x7f7f7fffu;
    if (largest > limit) atomic_min(status, stage + (element == F16 && largest <= finite ? in_program : 0));
}

// One value. Quads cannot be BF16, but this can.
INLINE float load_value(__global const void *tensor, uint element, uint index) {
    if (element == F32) return ((__global const float *)tensor)[index];
    if (element == F16) return vload_half(index, (__global const half *)tensor);
    return as_float((uint)((__global const ushort *)tensor)[index] << 16);
}

// The tanh form is x * sigmoid(2 u), with u = sqrt(2 / pi) * (x + 0.044715 x^3). The constants are those
// of -2 u * log2(e), and the cap keeps the power finite.
INLINE float4 gelu_tanh(float4 x) {
    const float4 exponent = x * mad(x * x, -0.10294324f, -2.3022082f);
    return x * native_recip(1.0f + powers(fmin(exponent, 60.0f)));
}

// A loop over a lane's own tiles, which must unroll for them to stay in registers.
#define EACH(index, count) _Pragma("unroll") for (uint index = 0; index < (count); ++index)

// Attention's scores are scaled by log2(e), so that softmax needs only powers of two. A masked key scores
// HIDDEN, and a running peak starts at NO_PEAK. Both are finite, since some compilers mishandle infinities.
#define HIDDEN -1e30f
#define NO_PEAK -1e29f

// Beside a quantised matrix lie two uint4 for each quad of rows: their scales, and the sums of their
// INT8 values.
INLINE float4 load_scales(__global const uint4 *row_scales, uint quad) { return as_float4(row_scales[2 * quad]); }

// After them, from `first` on, a GEMM's input lists its outliers. A quad has a uint4 of its rows' counts, and
// room for `most` entries of two uint4: a column for each row, and what the panel lacks of that value, in FP32.
INLINE uint outlier_list(uint first, uint most, uint quad) { return first + quad * (1 + 2 * most); }
