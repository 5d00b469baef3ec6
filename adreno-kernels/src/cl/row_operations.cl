// The row operations of a program, on any strides. A lane reads every value that it replaces, and no
// other lane does, so the output may be an operand.

#define COPY 0
#define ADD 1
#define MULTIPLY 2
#define EXP2 3
#define GELU 4
#define GELU_TANH 5
#define SILU 6
#define RELU 7
#define CHECK_MASK 8
#define CHECK 9

// Each of `count` lanes takes one of the `pieces` of a head.
#define PLACE_PARAMETERS uint count, uint tokens, uint heads, uint pieces, uint channels
#define TAKE_PLACE                                                                       \
    const uint index = GROUP * LANES + LANE, piece = index % pieces;                     \
    const uint head = index / pieces % heads, row = index / pieces / heads;              \
    const uint token = row % tokens, batch = row / tokens;                               \
    if (index >= count) return
#define OWN(name) LINE(name, batch, token, head)

INLINE float4 activated(uint op, float4 x) {
    if (op == GELU) return 0.5f * x * erfc(-M_SQRT1_2_F * x);
    if (op == GELU_TANH) return gelu_tanh(x);
    if (op == SILU) return x / (1.0f + powers(fmin(-M_LOG2E_F * x, 100.0f)));
    return fmax(x, 0.0f);
}

// output = op(a), plus or times b if there is one. A copy may add zeros: each head is `stored` channels
// wide, and the last `tail` more.
KERNEL(LANES) combine(DISPATCH, PLACE_PARAMETERS, uint op, uint has_b, uint stored, uint tail,
                      __global const void *a, STRIDES(a), __global const void *b, STRIDES(b),
                      __global void *output, STRIDES(output)) {
    TAKE_PLACE;
    const uint first = 4 * piece;
    float4 v = load_channels(a, OWN(a), first, channels);
    if (op >= CHECK_MASK) {
        report(status, stage, op == CHECK ? magnitude(v) : mask_magnitude(v), F16);
        return;
    }
    report(status, stage, magnitude(v), op >= EXP2 ? F16 : F32);
    if (op >= GELU) v = activated(op, v);
    if (op == EXP2) {
        if (any(v >= 16.0f)) report(status, stage, as_uint(F16_MAX), F16);
        v = powers(fmin(v, 16.0f));
    }
    if (has_b) {
        const float4 other = load_channels(b, OWN(b), first, channels);
        v = op == ADD ? v + other : v * other;
    }
    const uint end = head + 1 == heads ? stored + tail : stored;
    report(status, stage, store_channels(output, OWN(output), first, end, v), output_element);
}

// RoPE. A lane takes four pairs, which are two quads: side by side, or one in each half of the head.
KERNEL(LANES) rope(DISPATCH, PLACE_PARAMETERS, uint adjacent, __global const void *input, STRIDES(input),
                   __global const void *table, STRIDES(table), __global void *output, STRIDES(output)) {
    TAKE_PLACE;
    const uint low = adjacent ? 8 * piece : 4 * piece, high = low + (adjacent ? 4 : channels / 2);
    const uint low_end = adjacent ? channels : channels / 2;
    float8 v = (float8)(load_channels(input, OWN(input), low, low_end), load_channels(input, OWN(input), high, channels));
    float8 rotation = (float8)(load_channels(table, OWN(table), low, low_end), load_channels(table, OWN(table), high, channels));
    if (adjacent) {
        v = v.s02461357;
        rotation = rotation.s02461357;
    }
    v = (float8)(mad(-v.hi, rotation.hi, v.lo * rotation.lo), mad(v.lo, rotation.hi, v.hi * rotation.lo));
    if (adjacent) v = v.s04152637;
    const uint largest = store_channels(output, OWN(output), low, low_end, v.lo);
    report(status, stage, max(largest, store_channels(output, OWN(output), high, channels, v.hi)), output_element);
}

// The sum over the work-group. Each call needs its own `shared`.
INLINE float group_sum(__local float *shared, float4 partial) {
    shared[LANE] = (partial.x + partial.y) + (partial.z + partial.w);
    barrier(CLK_LOCAL_MEM_FENCE);
    float sum = 0;
    for (uint lane = 0; lane < LANES; ++lane) sum += shared[lane];
    return sum;
}

#define EACH_QUAD for (uint quad = LANE; quad < together * quads; quad += LANES)
#define NORM_LINE(name) LINE(name, batch, token, first_head + quad / quads)
#define NORM_QUAD(name) load_channels(name, NORM_LINE(name), quad % quads * 4, channels)

// A work-group normalises `together` heads. The factor is `base` plus the gain.
KERNEL(LANES) norm(DISPATCH, uint tokens, uint heads, uint together, uint channels, uint centred, uint has_gain,
                   uint has_bias, float base, float eps, __global const void *input, STRIDES(input),
                   __global const void *gain, STRIDES(gain), __global const void *bias, STRIDES(bias),
                   __global void *output, STRIDES(output)) {
    __local float shared[2][LANES];
    const uint per_row = heads / together, first_head = GROUP % per_row * together;
    const uint token = GROUP / per_row % tokens, batch = GROUP / per_row / tokens, quads = (channels + 3) / 4;
    float4 sum = 0, squares = 0;
    if (centred) EACH_QUAD sum += NORM_QUAD(input);
    const float mean = group_sum(shared[0], sum) / (together * channels);
    EACH_QUAD {
        const float4 v = NORM_QUAD(input) - mean;
        squares += quad % quads * 4 + (uint4)(0, 1, 2, 3) < channels ? v * v : (float4)0;
    }
    const float square_sum = group_sum(shared[1], squares), spread = rsqrt(square_sum / (together * channels) + eps);
    uint largest = magnitude(square_sum * 0.0f);
    EACH_QUAD {
        float4 v = (NORM_QUAD(input) - mean) * spread;
        if (has_gain) v *= base + NORM_QUAD(gain);
        if (has_bias) v += NORM_QUAD(bias);
        largest = max(largest, store_channels(output, NORM_LINE(output), quad % quads * 4, channels, v));
    }
    report(status, stage, largest, output_element);
}
