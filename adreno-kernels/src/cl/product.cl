// The core of every integer kernel: entry (i, j) of a tile gains the dot product of words a[i] and
// b[j]. Words of `a` are signed. `unsigned_product` takes unsigned words of `b`, and `signed_product`
// signed ones that have passed through `biased`, with accumulators that start at `initial_acc`.

#ifdef DOT_UNSIGNED
#define DOT_ROW(dot, a, b, acc) \
    (int4)(dot(a, b.x, acc.x), dot(a, b.y, acc.y), dot(a, b.z, acc.z), dot(a, b.w, acc.w))
#define DOT_TILE(dot, a, b, acc)                                              \
    (int16)(DOT_ROW(dot, a.x, b, acc.lo.lo), DOT_ROW(dot, a.y, b, acc.lo.hi), \
            DOT_ROW(dot, a.z, b, acc.hi.lo), DOT_ROW(dot, a.w, b, acc.hi.hi))
INLINE int16 signed_product(int16 acc, uint4 a, uint4 b) { return DOT_TILE(DOT_SIGNED, a, b, acc); }
INLINE int16 unsigned_product(int16 acc, uint4 a, uint4 b) { return DOT_TILE(DOT_UNSIGNED, a, b, acc); }
#else
// Without the instruction, whole tiles are multiplied at once, which suits a CPU's vector unit.
INLINE int16 plain_product(int16 acc, int16 a, int16 b) {
    return acc + a.s000044448888cccc * b.s048c048c048c048c + a.s111155559999dddd * b.s159d159d159d159d +
           a.s22226666aaaaeeee * b.s26ae26ae26ae26ae + a.s33337777bbbbffff * b.s37bf37bf37bf37bf;
}
INLINE int16 signed_product(int16 acc, uint4 a, uint4 b) {
    return plain_product(acc, convert_int16(as_char16(a)), convert_int16(as_char16(b)));
}
INLINE int16 unsigned_product(int16 acc, uint4 a, uint4 b) {
    return plain_product(acc, convert_int16(as_char16(a)), convert_int16(as_uchar16(b)));
}
#endif

#ifdef DOT_LACKS_SIGNED
// There is only signed by unsigned: add 128 to `b`, and start from -128 times the sum of `a`.
INLINE uint4 biased(uint4 b) {
    const uint top = 0x80808080u;
    return (uint4)(b.x ^ top, b.y ^ top, b.z ^ top, b.w ^ top);
}
INLINE int16 initial_acc(__global const uint4 *row_scales, uint quad) {
    const int4 start = as_int4(row_scales[2 * quad + 1]) * -128;
    return (int16)(start.xxxx, start.yyyy, start.zzzz, start.wwww);
}
#else
INLINE uint4 biased(uint4 b) { return b; }
INLINE int16 initial_acc(__global const uint4 *row_scales, uint quad) { return 0; }
#endif
