// RMS norm with a gain over whole rows; then, if `head_words` is not 0, RoPE on adjacent pairs, from a
// table that repeats after `rope_rows`. The target may be the source.
KERNEL(LANES) normalise(DISPATCH, uint rows, uint words,
                        __global const void *source, uint source_element, uint source_at, uint source_stride,
                        __global const float4 *restrict gains, uint gain_at, float eps,
                        __global const float4 *restrict rope, uint rope_at, uint rope_stride, uint rope_rows, uint head_words,
                        __global void *target, uint element, uint target_at, uint stride) {
    __local float shared[LANES];
    const uint row = GROUP * 8 + ROW, own_words = row < rows ? words : 0;
    source_at += row * source_stride;
    rope_at += row % rope_rows * rope_stride;
    float4 squares = 0;
    EACH_RUN(word, own_words) {
        const float16 v = load_run(source, source_element, source_at + word);
        squares += folded(v * v);
    }
    const float square_sum = row_sum(shared, squares), spread = rsqrt(square_sum / (4 * words) + eps);
    uint largest = magnitude(square_sum * 0.0f);
    EACH_RUN(word, own_words) {
        const uint at = target_at + row * stride + word;
        float16 v = load_run(source, source_element, source_at + word) * spread * load_floats(gains + gain_at + word);
        if (head_words > 0) {
            const float16 rotation = load_floats(rope + rope_at + word % head_words);
            const float8 even = mad(-v.odd, rotation.odd, v.even * rotation.even), odd = mad(v.even, rotation.odd, v.odd * rotation.even);
            v.even = even;
            v.odd = odd;
        }
        largest = max(largest, store_quad(target, element, at, v.lo.lo));
        largest = max(largest, store_quad(target, element, at + 1, v.lo.hi));
        largest = max(largest, store_quad(target, element, at + 2, v.hi.lo));
        largest = max(largest, store_quad(target, element, at + 3, v.hi.hi));
    }
    report(status, stage, largest, element);
}
