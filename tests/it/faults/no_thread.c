/* Preloaded, this makes threads fail to start, which `ulimit -u` does not do for root.
 *
 * NO_THREAD_NTH=n   refuses the nth, from 0, of the threads that the program itself starts.
 * NO_THREAD_MOST=n  refuses any thread, a driver's too, while n are alive.
 * NO_THREAD_MARK    names a file that a refusal creates. */

#define _GNU_SOURCE
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <sys/auxv.h>
#include <unistd.h>

struct start {
    void *(*body)(void *);
    void *argument;
};

static atomic_int started, alive;

static int is_the_programs(void *code) {
    Dl_info program, own;
    return dladdr((void *)getauxval(AT_ENTRY), &program) && dladdr(code, &own) &&
           own.dli_fbase == program.dli_fbase;
}

static void *run(void *boxed) {
    struct start start = *(struct start *)boxed;
    free(boxed);
    void *result = start.body(start.argument);
    alive--;
    return result;
}

int pthread_create(pthread_t *thread, const pthread_attr_t *attributes, void *(*body)(void *),
                   void *argument) {
    const char *nth = getenv("NO_THREAD_NTH"), *most = getenv("NO_THREAD_MOST");
    int others = alive++;
    if ((most && others >= atoi(most)) || (nth && is_the_programs(body) && started++ == atoi(nth))) {
        alive--;
        close(creat(getenv("NO_THREAD_MARK"), 0600));
        /* The real one leaves the failed call's code there, and QEMU reads it. */
        return errno = EAGAIN;
    }
    struct start *start = malloc(sizeof *start);
    *start = (struct start){body, argument};
    typeof(pthread_create) *create = dlsym(RTLD_NEXT, "pthread_create");
    return create(thread, attributes, run, start);
}
