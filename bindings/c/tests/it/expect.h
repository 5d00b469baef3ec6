// What the tests in C share. A test ends with `failures != 0`.

#include <heterovdiff.h>
#include <stdio.h>

static _Thread_local hvd_message message;
static _Atomic int failures;

#define CHECK(condition) \
    ((condition) ? 0 : (fprintf(stderr, "line %d: %s\n", __LINE__, message.text), failures++))
#define GIVES(code, call) CHECK((call) == (code) && (message.text[0] == 0) == ((code) == HVD_OK))
