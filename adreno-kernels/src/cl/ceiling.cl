// Dot products and nothing else: 32 independent chains a lane, on operands that stay in registers.
// Each round's operands depend on the last, so no compiler can hoist the products.
KERNEL(LANES) ceiling(DISPATCH, uint rounds, __global const uint4 *restrict seeds, __global int *restrict sink) {
    uint4 a = seeds[LANE], b = seeds[LANES + LANE];
    int16 left = 0, right = 1;
    for (uint index = 0; index < rounds; ++index) {
        EACH(repeat, REPEATS) {
            left = signed_product(left, a, b);
            right = signed_product(right, b, a);
            a = as_uint4(left.lo.lo);
            b = as_uint4(right.lo.lo);
        }
    }
    const int16 both = left + right;
    const int4 sum = both.lo.lo + both.lo.hi + both.hi.lo + both.hi.hi;
    sink[GROUP * LANES + LANE] = sum.x + sum.y + sum.z + sum.w;
}
