#define DP4A(name, signs)                                                                 \
    INLINE int name(uint a, uint b, int sum) {                                            \
        int result;                                                                       \
        __asm__("dp4a." signs " %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(sum)); \
        return result;                                                                    \
    }
DP4A(dp4a_signed, "s32.s32")
DP4A(dp4a_unsigned, "s32.u32")
#define DOT_SIGNED dp4a_signed
#define DOT_UNSIGNED dp4a_unsigned
