// A value to an operand, one lane for each pixel: upsampling, the norm, SiLU, then quantisation with
// a scale of the pixel's own. So no INT8 value depends on how a frame is cut into bands.

#define UNCHANGED 0
#define NORM_SILU 2

typedef struct {
    __global const half *values;
    __global const float4 *gain;
    uint activation;
    float inverse_size;
} Pixel;

INLINE float4 activated(Pixel pixel, uint quad) {
    const float4 v = vloada_half4(quad, pixel.values);
    if (pixel.activation == UNCHANGED) return v;
    const float4 normed = v * pixel.inverse_size * pixel.gain[quad];
    if (pixel.activation != NORM_SILU) return normed;
    // The cap keeps the power finite.
    return normed * native_recip(1.0f + native_exp2(fmin(normed * -1.442695f, 60.0f)));
}

// Offsets and row lengths count 16 bytes.
KERNEL(LANES) prepare(DISPATCH, uint rows, uint width, uint channels, uint activation, uint upsample, uint odd_start,
                      __global const uint4 *source, uint source_at, uint source_row,
                      __global const float4 *restrict weights, uint gain_at,
                      __global uint4 *target, uint target_at, uint target_row) {
    const uint index = GROUP * LANES + LANE, y = index / width, x = index % width;
    if (y >= rows) return;
    const uint quads = (channels + 3) / 4, planes = (channels + 31) / 32 * 2;
    source += source_at + ((y + odd_start) >> upsample) * source_row;
    target += target_at + y * target_row;
    Pixel pixel = {(__global const half *)source + (x >> upsample) * quads * 4, weights + gain_at, activation, 0.0f};

    if (activation != UNCHANGED) {
        float4 squares = 0.0f;
        for (uint quad = 0; quad < quads; ++quad) {
            const float4 v = vloada_half4(quad, pixel.values);
            squares = mad(v, v, squares);
        }
        pixel.inverse_size = rsqrt((squares.x + squares.y + squares.z + squares.w) / channels + 1e-24f);
    }
    float4 peaks = 0.0f;
    bool finite = true;
    for (uint quad = 0; quad < quads; ++quad) {
        const float4 v = activated(pixel, quad);
        peaks = fmax(peaks, fabs(v));
        finite &= within(v, FLT_MAX);
    }
    const float scale = fmax(fmax(peaks.x, peaks.y), fmax(peaks.z, peaks.w)) / 127.0f;
    const float inverse = scale >= FLT_MIN ? 1.0f / scale : 0.0f;

    int4 sum = 0;
    for (uint plane = 0; plane < planes; ++plane) {
        uint words[4];
#pragma unroll
        for (uint word = 0; word < 4; ++word) {
            const uint quad = 4 * plane + word;
            const int4 quantised = quad < quads ? convert_int4_rte(activated(pixel, quad) * inverse) : (int4)0;
            sum += quantised;
            words[word] = as_uint(convert_char4(quantised));
        }
        target[plane * width + x] = (uint4)(words[0], words[1], words[2], words[3]);
    }
    ((__global uint2 *)(target + planes * width))[x] = (uint2)(as_uint(scale), as_uint(sum.x + sum.y + sum.z + sum.w));
    if (!finite) atomic_min(status, stage);
}
