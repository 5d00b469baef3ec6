KERNEL(LANES) cast(DISPATCH, uint quads, uint from, uint to, __global const void *restrict input,
                   __global void *restrict output) {
    const uint quad = GROUP * LANES + LANE;
    if (quad < quads) report(status, stage, store_quad(output, to, quad, load_quad(input, from, quad)), to);
}
