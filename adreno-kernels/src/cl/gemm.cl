// The GEMM, with the weights' tiles read in place.

// llama.cpp's broadcast GEMM (pull request 24896) marks its local array so. Qualcomm does not say what the mark
// demands, so only a variant that reads as that one does has it: at addresses that the whole group shares.
#if BROADCAST && LANES_X == 1 && defined(cl_qcom_local_memory_control)
#pragma OPENCL EXTENSION cl_qcom_local_memory_control : enable
#define STAGING_MARK __attribute__((qcom_local_memory_control(0)))
#else
#define STAGING_MARK
#endif

KERNEL(LANES) gemm(DISPATCH, PANELS panels, GEMM_PARAMETERS) {
    __local uint4 staging[STAGING] STAGING_MARK;
    Span down, across;
    place_group(GROUP, rows, columns, &down, &across);
    row_scales += first_row / 2;

    int16 acc[ROW_QUADS * COLUMN_QUADS];
    EACH(i, ROW_QUADS) EACH(j, COLUMN_QUADS)
        acc[i * COLUMN_QUADS + j] = initial_acc(row_scales, quad_in(down, row_offset(i)));
    multiply(acc, staging, panels, first_row / 4 * words, down, weights + tiles_at, across, words);

    if (epilogue == SUMS) {
        EACH(i, ROW_QUADS) EACH(j, COLUMN_QUADS)
            store_sums(acc[i * COLUMN_QUADS + j], down.first_quad + row_offset(i), across.first_quad + column_offset(j), GEMM_ARGUMENTS);
        return;
    }
    uint quads[COLUMN_QUADS], largest = 0;
    EACH(j, COLUMN_QUADS) quads[j] = tiles_at + quad_start(quad_in(across, column_offset(j)), words);
    EACH(i, ROW_QUADS) {
        float16 v[COLUMN_QUADS];
        scale_rows(v, acc + i * COLUMN_QUADS, COLUMN_QUADS, row_scales, outliers_at, most_outliers, quad_in(down, row_offset(i)), weights, quads);
        EACH(j, COLUMN_QUADS) {
            const uint y = down.first_quad + row_offset(i), x = across.first_quad + column_offset(j);
            largest = max(largest, finish_tile(status, stage, v[j], y, x, GEMM_ARGUMENTS));
        }
    }
    report(status, stage, largest, element);
}
