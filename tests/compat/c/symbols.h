/* Every released C name still has its value, its type and its place, and every function links.
 * Sizes and offsets come in pairs: on a 64-bit host, then on the DSP. */

#if __STDC_HOSTED__
#include <heterovdiff.h>
#else
#include <heterovdiff_kernels.h>
#endif

#define HERE(host, dsp) (sizeof(void *) == 8 ? host : dsp)
#define CONSTANT(name, value) _Static_assert(name == value, #name);
#define TYPE(name, type) _Static_assert(__builtin_types_compatible_p(name, type), #name);
/* A struct that starts with its size may grow. Old programs still pass `released_NAME` there. */
#define STRUCT(name, relation, host, dsp)       \
    enum { released_##name = HERE(host, dsp) }; \
    _Static_assert(sizeof(name) relation released_##name, #name);
#define FIELD(name, field, type, host, dsp)    \
    TYPE(__typeof__(((name *)0)->field), type) \
    _Static_assert(offsetof(name, field) == HERE(host, dsp), #name "." #field);
#define FUNCTION(name, type)     \
    TYPE(__typeof__(name), type) \
    __attribute__((used, retain)) __typeof__(type) *const released_##name = name;

#include "../released/c.txt"
