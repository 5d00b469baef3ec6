// Tensors of any element type, whose offset and four strides count values.

#define STRIDES(name) \
    uint name##_element, uint name##_at, uint name##_batch, uint name##_token, uint name##_head, uint name##_channel

// The channels of one head.
typedef struct {
    uint element, at, stride;
} Line;

INLINE Line line_of(uint element, uint at, uint stride) {
    const Line line = {element, at, stride};
    return line;
}

#define LINE(name, b, t, h) \
    line_of(name##_element, name##_at + (b) * name##_batch + (t) * name##_token + (h) * name##_head, name##_channel)

INLINE bool is_quad(Line line, uint first, uint end) {
    return line.stride == 1 && line.element != BF16 && (line.at + first) % 4 == 0 && first + 4 <= end;
}

// Four channels from `first` on. Those from `end` on are not read, and are zero.
INLINE float4 load_channels(__global const void *tensor, Line line, uint first, uint end) {
    const uint at = line.at + first * line.stride;
    if (is_quad(line, first, end)) return load_quad(tensor, line.element, at / 4);
    float4 v = 0;
#pragma unroll 1
    for (uint left = min(4u, sub_sat(end, first)); left > 0; --left)
        v = (float4)(load_value(tensor, line.element, at + (left - 1) * line.stride), v.xyz);
    return v;
}

INLINE void store_value(__global void *tensor, uint element, uint index, float v) {
    const uint bits = as_uint(v);
    if (element == F32) ((__global float *)tensor)[index] = v;
    else if (element == F16) vstore_half_rte(v, index, (__global half *)tensor);
    else ((__global ushort *)tensor)[index] = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

// Stores the channels before `end`. Returns their largest magnitude.
INLINE uint store_channels(__global void *tensor, Line line, uint first, uint end, float4 v) {
    if (is_quad(line, first, end)) return store_quad(tensor, line.element, (line.at + first) / 4, v);
    uint largest = 0;
#pragma unroll 1
    for (uint channel = first; channel < min(first + 4, end); ++channel) {
        store_value(tensor, line.element, line.at + channel * line.stride, v.x);
        largest = max(largest, as_uint(fabs(v.x)));
        v = v.yzwx;
    }
    return largest;
}

// The magnitude of a mask's values, but for those that hide a key.
INLINE uint mask_magnitude(float4 v) { return magnitude(v <= MASK_HIDES ? (float4)0 : v); }
