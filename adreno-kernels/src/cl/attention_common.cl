// What attention's INT8 and FP32 kernels have in common. Keys come in blocks of 64, and a head's output
// channels in parts of 128, or of 64 where 128 does not divide them. A work-group makes one part.
//
// `redone` lists the queries that the FP32 kernel is to take. There is a list for each part of each head:
// first come all their lengths, and then room in each for every query. Sparse attention has a flag for each query
// instead, since only the queries of one group can be redone together.

#define BLOCK 64

#define PROBLEM_PARAMETERS                                                                                           \
    uint queries, uint keys, uint heads, uint kv_heads, float scale, __global const void *restrict mask,             \
        uint mask_element, uint mask_at, uint mask_query, uint mask_head, uint mask_key, float mask_hides
#define PROBLEM_ARGUMENTS \
    queries, keys, heads, kv_heads, scale, mask, mask_element, mask_at, mask_query, mask_head, mask_key, mask_hides

// The keys that a causal query sees.
INLINE uint keys_before(uint query, uint queries, uint keys) { return min(keys, sub_sat(query + 1 + keys, queries)); }

// Each of four scores has its own query and key.
INLINE float4 with_causal_mask(float4 scores, uint4 query, uint4 key, uint queries, uint keys) {
    return key + queries > query + keys ? (float4)HIDDEN : scores;
}

INLINE float4 with_mask(float4 scores, uint head, uint4 query, uint4 key, PROBLEM_PARAMETERS) {
    const uint4 at = mask_at + head * mask_head + min(key, (uint4)(keys - 1)) * mask_key + min(query, (uint4)(queries - 1)) * mask_query;
    const float4 added = (float4)(load_value(mask, mask_element, at.x), load_value(mask, mask_element, at.y),
                                  load_value(mask, mask_element, at.z), load_value(mask, mask_element, at.w));
    return added > mask_hides ? mad(added, M_LOG2E_F, scores) : (float4)HIDDEN;
}
