/* What a skel would give kernels.c, for qemu-hexagon: VTCM, a log and four C functions. */

#include "heterovdiff_kernels.h"

const char *run_kernels(void *vtcm, size_t vtcm_bytes);

enum { LINUX_WRITE = 64, LINUX_EXIT = 93, STANDARD_ERROR = 2 };

static char vtcm[HVD_VTCM_ENOUGH];

static void linux_call(size_t number, size_t first, const void *second, size_t third) {
    register size_t r0 __asm__("r0") = first;
    register const void *r1 __asm__("r1") = second;
    register size_t r2 __asm__("r2") = third;
    register size_t r6 __asm__("r6") = number;
    __asm__ volatile("trap0(#1)" : "+r"(r0) : "r"(r1), "r"(r2), "r"(r6) : "memory");
}

static _Noreturn void finish(const char *text, size_t status) {
    for (; *text; text++) linux_call(LINUX_WRITE, STANDARD_ERROR, text, 1);
    linux_call(LINUX_WRITE, STANDARD_ERROR, "\n", 1);
    for (;;) linux_call(LINUX_EXIT, status, NULL, 0);
}

_Noreturn void abort(void) { finish("the library aborted", 2); }

void *memcpy(void *to, const void *from, size_t bytes) {
    while (bytes--) ((char *)to)[bytes] = ((const char *)from)[bytes];
    return to;
}

/* Clang calls this to copy a struct. It is part of the compiler's runtime library. */
void __hexagon_memcpy_likely_aligned_min32bytes_mult8bytes(void *to, const void *from, size_t bytes) {
    memcpy(to, from, bytes);
}

void *memset(void *to, int byte, size_t bytes) {
    while (bytes--) ((char *)to)[bytes] = (char)byte;
    return to;
}

_Noreturn void _start(void) {
    const char *failure = run_kernels(vtcm, sizeof vtcm);
    finish(failure ? failure : "every kernel and the program agree with plain C", failure != NULL);
}
