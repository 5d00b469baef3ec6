// The GEMM, with the weights' tiles read in place.
KERNEL(LANES) gemm(DISPATCH, GEMM_PARAMETERS) {
    __local uint4 staging[STAGING];
    Span down, across;
    place_group(GROUP, rows, columns, &down, &across);
    panels += first_row / 4 * words;
    row_scales += first_row / 2;

    int16 acc[ROW_QUADS * COLUMN_QUADS];
    EACH(i, ROW_QUADS) EACH(j, COLUMN_QUADS)
        acc[i * COLUMN_QUADS + j] = initial_acc(row_scales, quad_in(down, row_offset(i)));
    multiply(acc, staging, panels, down, weights + tiles_at, across, words);

    uint largest = 0;
    EACH(i, ROW_QUADS) EACH(j, COLUMN_QUADS) {
        const uint y = down.first_quad + row_offset(i), x = across.first_quad + column_offset(j);
        largest = max(largest, finish_tile(status, stage, acc[i * COLUMN_QUADS + j], y, x, GEMM_ARGUMENTS));
    }
    report(status, stage, largest, element);
}
