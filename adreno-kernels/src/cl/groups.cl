// Groups of adjacent tokens. Each of their eight runs is a word: 512 times its count of groups, plus their
// size. The last one that is used has more groups than there can be tokens.

#define GROUPS_PARAMETERS uint run_0, uint run_1, uint run_2, uint run_3, uint run_4, uint run_5, uint run_6, uint run_7
#define GROUPS (uint8)(run_0, run_1, run_2, run_3, run_4, run_5, run_6, run_7)
#define LARGEST_GROUP 256

// Some tokens of one group.
typedef struct {
    uint group, first, end;
} Span;

// Cuts each group into spans of `most` tokens or fewer, and returns the span of this `number`.
INLINE Span span_of(uint8 groups, uint tokens, uint most, uint number) {
    uint group = 0, first = 0, size, spans;
    for (;; groups = groups.s12345677) {
        const uint count = groups.s0 / 512;
        size = groups.s0 % 512;
        spans = (size + most - 1) / most;
        if (number < count * spans) break;
        number -= count * spans;
        group += count;
        first += count * size;
    }
    const uint start = first + number / spans * size, own = start + number % spans * most;
    const Span span = {group + number / spans, own, min(min(own + most, start + size), tokens)};
    return span;
}

INLINE Span whole_group(uint8 groups, uint tokens, uint group) { return span_of(groups, tokens, LARGEST_GROUP, group); }

INLINE uint group_of(uint8 groups, uint token) {
    for (uint group = 0;; groups = groups.s12345677) {
        const uint count = groups.s0 / 512, size = groups.s0 % 512;
        if (token < count * size) return group + token / size;
        token -= count * size;
        group += count;
    }
}
