// The GEMM, with the weights' tiles read in place.
KERNEL(LANES) gemm(DISPATCH, GEMM_PARAMETERS) {
    __local uint4 staging[STAGING];
    Span down, across;
    place_group(GROUP, rows, columns, &down, &across);
    levels += first_row / 4 * words;
    steps += first_row / 2;

    int16 sums[ROW_QUADS * COLUMN_QUADS];
    EACH(i, ROW_QUADS) EACH(j, COLUMN_QUADS)
        sums[i * COLUMN_QUADS + j] = first_sums(steps, quad_in(down, row_offset(i)));
    multiply(sums, staging, levels, down, weights + tiles_at, across, words);

    uint largest = 0;
    EACH(i, ROW_QUADS) EACH(j, COLUMN_QUADS) {
        const uint y = down.first_quad + row_offset(i), x = across.first_quad + column_offset(j);
        largest = max(largest, finish_tile(status, stage, sums[i * COLUMN_QUADS + j], y, x, GEMM_ARGUMENTS));
    }
    report(status, stage, largest, element);
}
