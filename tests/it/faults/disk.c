/* Preloaded into the command by disk.rs, which says what each variable does. */
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <signal.h>
#include <stdarg.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

#define LOAD(field) BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, field))
/* Fails `call` with `error` if its argument has one of `bits`. */
#define REFUSE(call, argument, bits, error)                                           \
    LOAD(nr), BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, call, 0, 3), LOAD(args[argument]), \
        BPF_JUMP(BPF_JMP | BPF_JSET | BPF_K, bits, 0, 1), BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ERRNO | error)

__attribute__((constructor)) static void start(void) {
    /* Tests that run in the background inherit these as ignored. */
    signal(SIGHUP, SIG_DFL);
    signal(SIGQUIT, SIG_DFL);
    setrlimit(RLIMIT_CORE, &(struct rlimit){0, 0});
    if (!getenv("DISK_IS_PLAIN")) return;
    /* These calls bypass the C library. */
    struct sock_filter rules[] = {
#ifdef SYS_open
        REFUSE(SYS_open, 1, O_TMPFILE & ~O_DIRECTORY, EOPNOTSUPP),
#endif
        REFUSE(SYS_openat, 2, O_TMPFILE & ~O_DIRECTORY, EOPNOTSUPP),
        REFUSE(SYS_linkat, 4, AT_SYMLINK_FOLLOW, EPERM),
        REFUSE(SYS_renameat2, 4, RENAME_EXCHANGE, EINVAL),
        BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW),
    };
    struct sock_fprog filter = {sizeof rules / sizeof *rules, rules};
    if (prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) || prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter)) abort();
}

int fsync(int fd) {
    static _Atomic int calls;
    const char *hold = getenv("DISK_HOLD_AT"), *until = getenv("DISK_HOLD_UNTIL");
    if (hold && ++calls == atoi(hold)) {
        dprintf(1, "held\n");
        for (int naps = 0; access(until, F_OK); naps++) {
            if (naps == 6000) _exit(99);
            usleep(20000);
        }
    }
    return 0;
}

static void note(const char *path) {
    const char *folder = getenv("DISK_LIST");
    if (folder && path && !strncmp(path, folder, strlen(folder))) dprintf(1, "%s\n", path);
}

int open64(const char *path, int flags, ...) {
    va_list rest;
    va_start(rest, flags);
    int mode = va_arg(rest, int);
    va_end(rest);
    note(path);
    return syscall(SYS_openat, AT_FDCWD, path, flags, mode);
}

int statx(int folder, const char *path, int flags, unsigned mask, struct statx *found) {
    note(path);
    return syscall(SYS_statx, folder, path, flags, mask, found);
}
