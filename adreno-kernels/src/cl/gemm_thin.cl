// The GEMM of a few rows, whose time is that of reading the weights. A work-group takes four rows and
// one panel of 32 columns. Its lanes share out the words of the sum, so together they read the panel
// once, from start to end. The accumulators are exact, so the result has the bits of the tiled GEMM's.

// A lane fetches this many words before it uses one, so that their loads are in flight together.
#define AHEAD 4

KERNEL(LANES) gemm(DISPATCH, __global const uint4 *restrict panels, GEMM_PARAMETERS) {
    __local int16 parts[LANES];
    const uint row_quads = (rows + 3) / 4, y = GROUP % row_quads, x = GROUP / row_quads * 8 + LANE % 8;
    panels += first_row / 4 * words;
    row_scales += first_row / 2;

    __global const uint4 *own_rows = panels + quad_start(y, words), *own_columns = weights + tiles_at + quad_start(x, words);
    int16 acc = 0;
    for (uint first = LANE / 8; first < words; first += AHEAD * LANES / 8) {
        uint4 a[AHEAD], b[AHEAD];
        EACH(i, AHEAD) {
            const uint word = min(first + i * LANES / 8, words - 1);
            a[i] = WORDS(own_rows, word);
            b[i] = WORDS(own_columns, word);
        }
        EACH(i, AHEAD) acc = signed_product(acc, first + i * LANES / 8 < words ? a[i] : (uint4)0, biased(b[i]));
    }
    parts[LANE] = acc;
    barrier(CLK_LOCAL_MEM_FENCE);

    if (LANE >= 8) return;
    acc = initial_acc(row_scales, y);
    for (uint lane = LANE; lane < LANES; lane += 8) acc += parts[lane];
    if (epilogue == SUMS) {
        store_sums(acc, y, x, GEMM_ARGUMENTS);
        return;
    }
    const uint quad = tiles_at + quad_start(x, words);
    float16 v;
    scale_rows(&v, &acc, 1, row_scales, outliers_at, most_outliers, y, weights, &quad);
    report(status, stage, finish_tile(status, stage, v, y, x, GEMM_ARGUMENTS), element);
}
