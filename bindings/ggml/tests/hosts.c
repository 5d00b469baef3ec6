// Passes itself off as another ggml, by defining three of its functions, and loads the plug-in.
//
//     hosts same|version|layout|numbers WORDS
//
// It succeeds if `same` is accepted, or if another is refused with these words.

#define _GNU_SOURCE
#include <dlfcn.h>

#include "support.h"

#define REAL(name) ((__typeof__(&name))dlsym(RTLD_NEXT, #name))

static const char *difference, *words;
static bool has_said_so;

static bool differs_in(const char *what) { return strcmp(difference, what) == 0; }

const char *ggml_version(void) { return differs_in("version") ? "0.9.5" : REAL(ggml_version)(); }

// As if the struct had two more callbacks before that field.
size_t ggml_backend_buffer_get_size(ggml_backend_buffer_t buffer) {
    return REAL(ggml_backend_buffer_get_size)((void *)((void **)buffer + 2 * differs_in("layout")));
}

// As if an operation had been removed.
const char *ggml_op_name(enum ggml_op op) {
    return REAL(ggml_op_name)(op + (differs_in("numbers") && op > GGML_OP_ROPE && op + 1 < GGML_OP_COUNT));
}

static void listen(enum ggml_log_level level, const char *text, void *unused) {
    (void)unused;
    has_said_so |= level == GGML_LOG_LEVEL_ERROR && strstr(text, words);
}

int main(int argc, char **argv) {
    EXPECT(argc == 3);
    difference = argv[1], words = argv[2];
    ggml_log_set(listen, NULL);
    bool is_loaded = ggml_backend_load(getenv("GGML_BACKEND_PATH"));
    EXPECT(differs_in("same") ? is_loaded : !is_loaded && has_said_so);
}
