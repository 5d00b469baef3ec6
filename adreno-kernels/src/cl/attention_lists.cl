// The keys that sparse attention's tiled kernels visit.
//
// `gather_keys` turns each list of flags into an *index*: an entry for each quad of keys that a listed group
// touches. Sixteen entries make a block, so small groups share one, and no block has a skipped quad. An entry
// is 16 times its quad, plus a bit for each of its keys that is in the group. The index starts with its count of
// blocks, and entries of zero fill up the last.
//
// A work-group's queries are of one group, and so have one index. Its lanes beyond the group only help to stage.

#define ENTRIES 16

// A dispatch takes `tiles` spans of each head's queries. The indices in hand start at `first_indexed`'s.
#define SPARSE_PARAMETERS                                                                                   \
    GROUPS_PARAMETERS, uint first_tile, uint tiles, __global const uint *restrict indices, uint first_indexed, \
        uint index_head, uint index_group
#define INDEX_OF(head, span) (indices + ((head) * index_head + ((span).group - first_indexed) * index_group))

INLINE uint entry_of(__global const uint *index, uint block, uint place) { return (index + place)[(block + 1) * ENTRIES]; }
INLINE uint quad_of(uint entry) { return entry / 16; }
INLINE int shows(uint entry, uint key) { return (entry & 1u << key) != 0; }
