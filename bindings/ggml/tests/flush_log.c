// llama.cpp's tools print on a thread that they do not wait for, so their last lines are sometimes
// lost. Preloaded into one, this waits at its exit.

#define _GNU_SOURCE
#include <dlfcn.h>

__attribute__((destructor)) static void flush_log(void) {
    void *(*common_log_main)(void) = dlsym(RTLD_DEFAULT, "_Z15common_log_mainv");
    void (*common_log_pause)(void *) = dlsym(RTLD_DEFAULT, "_Z16common_log_pauseP10common_log");
    // QEMU inherits the library, and has no such log.
    if (common_log_main && common_log_pause) common_log_pause(common_log_main());
}
