// The main loop of the GEMM: one work-group's TILE_ROWS x TILE_COLUMNS of the product of two INT8
// matrices in panels, exact in INT32.
//
// Loads limit a dp4a kernel, so each word is used many times: a lane owns ROW_QUADS x COLUMN_QUADS
// tiles of 4 x 4 accumulators, and two 16-byte loads feed a tile's 16 dot products. The inputs are
// taken in slabs of 32, which the group stages in two halves of local memory:
//
//   for each slab:
//       put the slab that was fetched in one half;                barrier
//       fetch the next one                                        (a contiguous 16-byte load a lane)
//       for each of its 8 words:  acc[i][j] += rows[i] . columns[j]
//
// So a fetch has a whole slab's arithmetic to arrive in, and one barrier a slab is enough. Without
// STAGED each lane reads its words through the cache.
//
// An Adreno's local memory is fastest when a whole wave reads one address. So with BROADCAST the lanes
// of a wave share their columns, and only those are staged. Each lane has four rows of its own, which it
// reads through the cache, or with IMAGE through the texture cache.

#define LANES_X (TILE_COLUMNS / (4 * COLUMN_QUADS))
#define LANES_Y (TILE_ROWS / (4 * ROW_QUADS))
#define LANES (LANES_X * LANES_Y)
// The uint4 that hold 32 inputs of a panel, of the group's rows and of its columns.
#define PANEL_SLAB 64
#define ROW_SLAB (TILE_ROWS / 32 * PANEL_SLAB)
#define COLUMN_SLAB (TILE_COLUMNS / 32 * PANEL_SLAB)
#define STAGING (BROADCAST ? 4 * TILE_COLUMNS : STAGED ? 2 * (ROW_SLAB + COLUMN_SLAB) : 1)
#define COPIES(slab) (((slab) + LANES - 1) / LANES)
#define EACH_COPY(copy, slab) EACH(copy, COPIES(slab)) if ((slab) % LANES == 0 || copy * LANES + LANE < (slab))

// Where a group's tile lies along one axis. Past the edge, a lane repeats the last panel's work.
typedef struct {
    uint first_quad, last_panel;
} Span;

INLINE uint quad_in(Span span, uint offset) {
    const uint quad = span.first_quad + offset;
    return min(quad / 8, span.last_panel) * 8 + quad % 8;
}

INLINE uint slab_start(Span span, uint index, uint words) {
    return min(span.first_quad / 8 + index / PANEL_SLAB, span.last_panel) * words * WORD_STRIDE + index % PANEL_SLAB;
}

// Groups go down a band of BAND tiles before they move right, so that those which run together
// share both operands in the cache.
INLINE void place_group(uint group, uint rows, uint columns, __private Span *down, __private Span *across) {
    const uint tiles_y = (rows + TILE_ROWS - 1) / TILE_ROWS;
    const uint per_band = (columns + TILE_COLUMNS - 1) / TILE_COLUMNS * BAND;
    const uint top = group / per_band * BAND, height = min((uint)BAND, tiles_y - top);
    down->first_quad = (top + group % per_band % height) * (TILE_ROWS / 4);
    down->last_panel = (rows - 1) / 32;
    across->first_quad = group % per_band / height * (TILE_COLUMNS / 4);
    across->last_panel = (columns - 1) / 32;
}

#if BROADCAST
INLINE uint row_offset(uint i) { return LANE % LANES_Y; }
INLINE uint column_offset(uint j) { return LANE / LANES_Y % LANES_X * COLUMN_QUADS + j; }
#else
INLINE uint row_offset(uint i) { return lane_y(LANES_X) + i * LANES_Y; }
INLINE uint column_offset(uint j) { return lane_x(LANES_X) + j * LANES_X; }
#endif

INLINE void add_word(__private int16 *acc, __private const uint4 *rows, __private const uint4 *columns) {
    EACH(i, ROW_QUADS) EACH(j, COLUMN_QUADS) acc[i * COLUMN_QUADS + j] = signed_product(acc[i * COLUMN_QUADS + j], rows[i], columns[j]);
}

#if BROADCAST
// A staged slab is [word][column]. It is small, so lanes copy single words of it, and none stands idle.
#define WORD_COPIES (8 * TILE_COLUMNS / LANES)
#define COPY_STRIDE (LANES / TILE_COLUMNS * 4 * WORD_STRIDE)

// A lane fetches a whole slab of its rows before the barrier, so that it waits for both at once.
INLINE void multiply(__private int16 *acc, __local uint4 *staging, PANELS a, uint a_first, Span down,
                     __global const uint4 *restrict b, Span across, uint words) {
    const uint a_at = a_first + quad_start(quad_in(down, row_offset(0)), words);
    b += quad_start(quad_in(across, LANE % TILE_COLUMNS / 4), words) + LANE / TILE_COLUMNS * WORD_STRIDE;
    __global const uint *b_at = (__global const uint *)b + LANE % 4;
    uint b_next[WORD_COPIES];
    EACH(c, WORD_COPIES) b_next[c] = b_at[c * COPY_STRIDE];
    const uint slabs = words / 8;
    for (uint index = 0; index < slabs; ++index) {
        __local uint4 *slab = staging + index % 2 * (STAGING / 2);
        uint4 rows[8];
        EACH(word, 8) rows[word] = PANEL_WORDS(a, a_at + index * PANEL_SLAB, word);
        EACH(c, WORD_COPIES) ((__local uint *)slab)[c * LANES + LANE] = biased(b_next[c]).x;
        barrier(CLK_LOCAL_MEM_FENCE);
        const uint next = min(index + 1, slabs - 1) * PANEL_SLAB;
        EACH(c, WORD_COPIES) b_next[c] = (b_at + 4 * next)[c * COPY_STRIDE];
#pragma unroll DEPTH_UNROLL
        for (int word = 0; word < 8; ++word) {
            uint4 columns[COLUMN_QUADS];
            EACH(j, COLUMN_QUADS) columns[j] = (slab + column_offset(j))[word * (TILE_COLUMNS / 4)];
            add_word(acc, rows + word, columns);
        }
    }
}
#elif STAGED
INLINE void multiply_slab(__private int16 *acc, __local const uint4 *slab) {
#pragma unroll DEPTH_UNROLL
    for (int word = 0; word < 8; ++word) {
        uint4 rows[ROW_QUADS], columns[COLUMN_QUADS];
        EACH(i, ROW_QUADS) rows[i] = WORDS(slab + quad_start(row_offset(i), 8), word);
        EACH(j, COLUMN_QUADS) columns[j] = WORDS(slab + ROW_SLAB + quad_start(column_offset(j), 8), word);
        add_word(acc, rows, columns);
    }
}

INLINE void multiply(__private int16 *acc, __local uint4 *staging, PANELS a, uint a_first, Span down,
                     __global const uint4 *restrict b, Span across, uint words) {
    a += a_first;
    uint a_at[COPIES(ROW_SLAB)], b_at[COPIES(COLUMN_SLAB)];
    uint4 a_next[COPIES(ROW_SLAB)], b_next[COPIES(COLUMN_SLAB)];
    EACH(c, COPIES(ROW_SLAB)) a_next[c] = a[a_at[c] = slab_start(down, c * LANES + LANE, words)];
    EACH(c, COPIES(COLUMN_SLAB)) b_next[c] = b[b_at[c] = slab_start(across, c * LANES + LANE, words)];
    const uint slabs = words / 8;
    for (uint index = 0; index < slabs; ++index) {
        __local uint4 *slab = staging + index % 2 * (ROW_SLAB + COLUMN_SLAB);
        EACH_COPY(c, ROW_SLAB) slab[c * LANES + LANE] = a_next[c];
        EACH_COPY(c, COLUMN_SLAB) slab[ROW_SLAB + c * LANES + LANE] = biased(b_next[c]);
        barrier(CLK_LOCAL_MEM_FENCE);
        const uint next = min(index + 1, slabs - 1) * PANEL_SLAB;
        EACH_COPY(c, ROW_SLAB) a_next[c] = a[a_at[c] + next];
        EACH_COPY(c, COLUMN_SLAB) b_next[c] = b[b_at[c] + next];
        multiply_slab(acc, slab);
    }
}
#else
INLINE void multiply(__private int16 *acc, __local uint4 *staging, PANELS a, uint a_first, Span down,
                     __global const uint4 *restrict b, Span across, uint words) {
    a += a_first;
    __global const uint4 *a_at[ROW_QUADS], *b_at[COLUMN_QUADS];
    EACH(i, ROW_QUADS) a_at[i] = a + quad_start(quad_in(down, row_offset(i)), words);
    EACH(j, COLUMN_QUADS) b_at[j] = b + quad_start(quad_in(across, column_offset(j)), words);
    for (uint slab = 0; slab < words / 8; ++slab) {
#pragma unroll DEPTH_UNROLL
        for (int word = 0; word < 8; ++word) {
            uint4 rows[ROW_QUADS], columns[COLUMN_QUADS];
            EACH(i, ROW_QUADS) rows[i] = WORDS(a_at[i], word);
            EACH(j, COLUMN_QUADS) columns[j] = biased(WORDS(b_at[j], word));
            add_word(acc, rows, columns);
        }
        EACH(i, ROW_QUADS) a_at[i] += PANEL_SLAB;
        EACH(j, COLUMN_QUADS) b_at[j] += PANEL_SLAB;
    }
}
#endif
