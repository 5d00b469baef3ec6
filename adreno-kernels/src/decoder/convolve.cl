// Convolution as an implicit GEMM: a row for each pixel, a column for each output channel, and the
// weight tiles read in place. No patch matrix is made: the main loop of `gemm_core.cl` fetches its rows
// straight from the neighbouring pixels, in up to three frames.
//
// Each pixel has a scale of its own, so INT32 accumulators last for one tap of the kernel only:
//
//   for each tap:
//       acc     = the neighbour under the tap . the tap's weights     (exact, on dp4a)
//       totals += acc * that neighbour's scale                        (FP32)
//   output = totals * the channel's scale + bias + residual, then ReLU
//
// Zero padding is a scale of zero for a neighbour outside the frame. Frames before the clip are skipped,
// by `first_tap`. A slab is 32 input channels. Offsets and row lengths count 16 bytes.

typedef struct {
    __global const uint4 *oldest, *middle, *newest;
    uint first_tap, taps, side, slabs;
    uint width, rows, row_length, row_above;
} Operands;

// A pixel's neighbour: its INT8 values, a plane of 16 channels every `width`, and their scale and sum.
typedef struct {
    __global const uint4 *values;
    uint2 scale_and_sum;
} Neighbour;

INLINE uint2 place_of(Operands in, uint pixel) { return (uint2)(pixel % in.width, pixel / in.width + in.row_above); }

// Taps run over frames, then rows, then columns. A kernel's side is 1 or 3.
INLINE Neighbour neighbour(Operands in, uint2 place, uint tap) {
    const uint frame = in.side == 1 ? tap : tap / 9;
    if (in.side > 1) place += (uint2)(tap % 3, tap / 3 % 3) - 1;
    const bool inside = place.x < in.width && place.y < in.rows;
    const uint x = inside ? place.x : 0, y = inside ? place.y : 0;
    __global const uint4 *row = (frame == 0 ? in.oldest : frame == 1 ? in.middle : in.newest) + y * in.row_length;
    const uint2 scale_and_sum = ((__global const uint2 *)(row + 2 * in.slabs * in.width))[x];
    const Neighbour found = {row + x, inside ? scale_and_sum : (uint2)0};
    return found;
}

INLINE float16 add_tap(float16 totals, int16 acc, uint4 scales, uint4 value_sums) {
#ifdef DOT_LACKS_SIGNED
    // `biased` has added 128 to each weight.
    const int4 excess = as_int4(value_sums) * 128;
    acc -= (int16)(excess.xxxx, excess.yyyy, excess.zzzz, excess.wwww);
#endif
    return mad(convert_float16(acc), in_each_column(as_float4(scales)), totals);
}

#define TILES (ROW_QUADS * COLUMN_QUADS)

#if STAGED
// Two slabs, then two taps' scales and sums.
#define SHARED (STAGING + TILE_ROWS)

INLINE void stage_word(__local uint *slab, uint index, uint word, uint values) {
    const uint row = index % TILE_ROWS;
    slab[row / 32 * 256 + (index / TILE_ROWS * 4 + word) * 32 + row % 32] = values;
}

// A copy is 16 channels of one pixel, so adjacent lanes read adjacent bytes.
INLINE void sum_taps(__private float16 *totals, __local uint4 *staging, Operands in, Span down,
                     __global const uint4 *restrict b, Span across) {
    uint2 places[COPIES(ROW_SLAB)];
    Neighbour from[COPIES(ROW_SLAB)];
    uint b_at[COPIES(COLUMN_SLAB)];
    uint4 a_next[COPIES(ROW_SLAB)], b_next[COPIES(COLUMN_SLAB)];
    uint index = in.first_tap * in.slabs;
    EACH_COPY(c, ROW_SLAB) {
        places[c] = place_of(in, 4 * down.first_quad + (c * LANES + LANE) % TILE_ROWS);
        from[c] = neighbour(in, places[c], in.first_tap);
        a_next[c] = from[c].values[(c * LANES + LANE) / TILE_ROWS * in.width];
    }
    EACH_COPY(c, COLUMN_SLAB) {
        b_at[c] = slab_start(across, c * LANES + LANE, 8 * in.taps * in.slabs);
        b_next[c] = b[b_at[c] + index * PANEL_SLAB];
    }
    for (uint tap = in.first_tap; tap < in.taps; ++tap) {
        __local uint4 *scales = staging + STAGING + tap % 2 * (TILE_ROWS / 2);
        EACH_COPY(c, TILE_ROWS) {
            ((__local uint *)scales)[c * LANES + LANE] = from[c].scale_and_sum.x;
            ((__local uint *)scales)[c * LANES + LANE + TILE_ROWS] = from[c].scale_and_sum.y;
        }
        int16 acc[TILES];
        EACH(t, TILES) acc[t] = 0;
        for (uint next = 1; next <= in.slabs; ++next) {
            __local uint4 *slab = staging + index % 2 * (ROW_SLAB + COLUMN_SLAB);
            EACH_COPY(c, ROW_SLAB) {
                stage_word((__local uint *)slab, c * LANES + LANE, 0, a_next[c].x);
                stage_word((__local uint *)slab, c * LANES + LANE, 1, a_next[c].y);
                stage_word((__local uint *)slab, c * LANES + LANE, 2, a_next[c].z);
                stage_word((__local uint *)slab, c * LANES + LANE, 3, a_next[c].w);
            }
            EACH_COPY(c, COLUMN_SLAB) slab[ROW_SLAB + c * LANES + LANE] = biased(b_next[c]);
            barrier(CLK_LOCAL_MEM_FENCE);
            // Fetch the next slab, which after a tap's last is the next tap's first.
            const uint plane = next == in.slabs ? 0 : 2 * next;
            EACH_COPY(c, ROW_SLAB) {
                if (plane == 0) from[c] = neighbour(in, places[c], min(tap + 1, in.taps - 1));
                a_next[c] = from[c].values[(plane + (c * LANES + LANE) / TILE_ROWS) * in.width];
            }
            index += 1;
            EACH_COPY(c, COLUMN_SLAB) b_next[c] = b[b_at[c] + min(index, in.taps * in.slabs - 1) * PANEL_SLAB];
            multiply_slab(acc, slab);
        }
        EACH(t, TILES) {
            const uint quad = row_offset(t / COLUMN_QUADS);
            totals[t] = add_tap(totals[t], acc[t], scales[quad], scales[quad + TILE_ROWS / 4]);
        }
    }
}
#else
#define SHARED 1

INLINE void sum_taps(__private float16 *totals, __local uint4 *staging, Operands in, Span down,
                     __global const uint4 *restrict b, Span across) {
    EACH(i, ROW_QUADS) {
        uint2 places[4];
        EACH(p, 4) places[p] = place_of(in, 4 * (down.first_quad + row_offset(i)) + p);
        for (uint tap = in.first_tap; tap < in.taps; ++tap) {
            Neighbour from[4];
            EACH(p, 4) from[p] = neighbour(in, places[p], tap);
            int16 acc[COLUMN_QUADS];
            EACH(j, COLUMN_QUADS) acc[j] = 0;
            for (uint plane = 0; plane < 2 * in.slabs; ++plane) {
                const uint at = plane * in.width;
                const uint16 a = (uint16)(from[0].values[at], from[1].values[at], from[2].values[at], from[3].values[at]);
                EACH(j, COLUMN_QUADS) {
                    __global const uint4 *words = b + quad_start(quad_in(across, column_offset(j)), 8 * in.taps * in.slabs) +
                                                  (8 * tap * in.slabs + 4 * plane) * WORD_STRIDE;
                    acc[j] = signed_product(acc[j], a.s048c, biased(words[0]));
                    acc[j] = signed_product(acc[j], a.s159d, biased(words[WORD_STRIDE]));
                    acc[j] = signed_product(acc[j], a.s26ae, biased(words[2 * WORD_STRIDE]));
                    acc[j] = signed_product(acc[j], a.s37bf, biased(words[3 * WORD_STRIDE]));
                }
            }
            const uint8 scales = (uint8)(from[0].scale_and_sum, from[1].scale_and_sum, from[2].scale_and_sum, from[3].scale_and_sum);
            EACH(j, COLUMN_QUADS)
                totals[i * COLUMN_QUADS + j] = add_tap(totals[i * COLUMN_QUADS + j], acc[j], scales.even, scales.odd);
        }
    }
}
#endif

typedef struct {
    __global const uint4 *residual;
    __global uint4 *target;
    uint pixels, width, quads, row_length, has_residual, relu;
} Results;

INLINE bool finish_pixel(Results out, uint pixel, uint quad, float4 v) {
    if (pixel >= out.pixels) return true;
    const uint at = pixel / out.width * 2 * out.row_length + pixel % out.width * out.quads + quad;
    if (out.has_residual) v += load_quad(out.residual, F16, at);
    // Unlike fmax, this keeps a NaN for the check.
    if (out.relu) v = select(v, (float4)0, v < 0.0f);
    return store_quad(out.target, F16, at, v) <= as_uint(F16_MAX);
}

KERNEL(LANES) convolve(DISPATCH, uint rows, uint width, uint outputs,
                       __global const uint4 *oldest, uint oldest_at, __global const uint4 *middle, uint middle_at,
                       __global const uint4 *newest, uint newest_at,
                       uint first_tap, uint taps, uint side, uint slabs, uint operand_rows, uint operand_row, uint row_above,
                       __global const uint4 *restrict weights, uint tiles_at, uint scales_at, uint bias_at,
                       __global const uint4 *residual, uint residual_at, uint has_residual, uint relu,
                       __global uint4 *target, uint target_at, uint target_row) {
    __local uint4 staging[SHARED];
    const Operands in = {oldest + oldest_at, middle + middle_at, newest + newest_at, first_tap, taps, side, slabs,
                         width, operand_rows, operand_row, row_above};
    const Results out = {residual + residual_at, target + target_at, rows * width, width, (outputs + 3) / 4,
                         target_row, has_residual, relu};
    Span down, across;
    place_group(GROUP, out.pixels, outputs, &down, &across);
    float16 totals[TILES];
    EACH(t, TILES) totals[t] = 0.0f;
    sum_taps(totals, staging, in, down, weights + tiles_at, across);

    bool finite = true;
    EACH(t, TILES) {
        const uint pixel = 4 * (down.first_quad + row_offset(t / COLUMN_QUADS));
        const uint quad = across.first_quad + column_offset(t % COLUMN_QUADS);
        if (quad >= out.quads) continue;
        const float16 v = mad(totals[t], in_each_row(as_float4(weights[scales_at + quad])),
                              in_each_row(as_float4(weights[bias_at + quad])));
        finite &= finish_pixel(out, pixel, quad, v.lo.lo);
        finite &= finish_pixel(out, pixel + 1, quad, v.lo.hi);
        finite &= finish_pixel(out, pixel + 2, quad, v.hi.lo);
        finite &= finish_pixel(out, pixel + 3, quad, v.hi.hi);
    }
    if (!finite) atomic_min(status, stage);
}
