// The core of every integer kernel: entry (i, j) of a tile gains the dot product of words a[i] and
// b[j]. Words of `a` are signed. Those of `b` are unsigned, or signed and passed through `biased`.

#ifdef DOT_MIXED
#define DOT_ROW(dot, a, b, sums) \
    (int4)(dot(a, b.x, sums.x), dot(a, b.y, sums.y), dot(a, b.z, sums.z), dot(a, b.w, sums.w))
#define DOT_TILE(dot, a, b, sums)                                                  \
    (int16)(DOT_ROW(dot, a.x, b, sums.lo.lo), DOT_ROW(dot, a.y, b, sums.lo.hi), \
            DOT_ROW(dot, a.z, b, sums.hi.lo), DOT_ROW(dot, a.w, b, sums.hi.hi))
INLINE int16 signed_product(int16 sums, uint4 a, uint4 b) { return DOT_TILE(DOT_SIGNED, a, b, sums); }
INLINE int16 mixed_product(int16 sums, uint4 a, uint4 b) { return DOT_TILE(DOT_MIXED, a, b, sums); }
#else
// Without the instruction, whole tiles are multiplied at once, which suits a CPU's vector unit.
INLINE int16 plain_product(int16 sums, int16 a, int16 b) {
    return sums + a.s000044448888cccc * b.s048c048c048c048c + a.s111155559999dddd * b.s159d159d159d159d +
           a.s22226666aaaaeeee * b.s26ae26ae26ae26ae + a.s33337777bbbbffff * b.s37bf37bf37bf37bf;
}
INLINE int16 signed_product(int16 sums, uint4 a, uint4 b) {
    return plain_product(sums, convert_int16(as_char16(a)), convert_int16(as_char16(b)));
}
INLINE int16 mixed_product(int16 sums, uint4 a, uint4 b) {
    return plain_product(sums, convert_int16(as_char16(a)), convert_int16(as_uchar16(b)));
}
#endif

#ifdef DOT_LACKS_SIGNED
// There is only signed by unsigned: add 128 to `b`, and start from -128 times the sum of `a`.
INLINE uint4 biased(uint4 b) {
    const uint top = 0x80808080u;
    return (uint4)(b.x ^ top, b.y ^ top, b.z ^ top, b.w ^ top);
}
INLINE int16 first_sums(__global const uint4 *steps, uint quad) {
    const int4 start = as_int4(steps[2 * quad + 1]) * -128;
    return (int16)(start.xxxx, start.yyyy, start.zzzz, start.wwww);
}
#else
INLINE uint4 biased(uint4 b) { return b; }
INLINE int16 first_sums(__global const uint4 *steps, uint quad) { return 0; }
#endif

// Lanes form a grid `width` wide. Neighbours share an operand, which halves local-memory cycles.
INLINE uint lane_x(uint width) { return LANE / 2 % width; }
INLINE uint lane_y(uint width) { return LANE % 2 + LANE / (2 * width) * 2; }
