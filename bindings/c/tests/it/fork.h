// What the tests of forks share.

#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "expect.h"

// A process that hangs is ended after this many seconds.
enum { PATIENCE = 60 };

#define REFUSED(code, call) (GIVES(code, call), CHECK(strstr(message.text, "fork")))
#define IN_A_CHILD(...)                                            \
    do {                                                           \
        int status, child = fork();                                \
        if (child == 0) {                                          \
            alarm(PATIENCE / 2);                                   \
            __VA_ARGS__;                                           \
            exit(failures != 0);                                   \
        }                                                          \
        CHECK(waitpid(child, &status, 0) == child && status == 0); \
    } while (0)
