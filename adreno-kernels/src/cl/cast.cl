KERNEL(LANES) cast(DISPATCH, uint quads, uint from, uint to, __global const void *restrict input,
                   __global void *restrict output) {
    const uint quad = GROUP * LANES + LANE;
    if (quad < quads && !store_quad(output, to, quad, load_quad(input, from, quad))) atomic_min(status, stage);
}
