/* The part of FastRPC that HeteroVDiff uses. Names and numbers are those of inc/remote.h,
 * inc/rpcmem.h and inc/AEEStdErr.h in qualcomm/fastrpc. Functions appear as pointer types, because
 * the library is loaded at run time. */
#pragma once
#include <stddef.h>
#include <stdint.h>

#define CDSP_DOMAIN_ID 3

/* Requests of remote_session_control. */
#define FASTRPC_THREAD_PARAMS 1
#define DSPRPC_CONTROL_UNSIGNED_MODULE 2
#define FASTRPC_REMOTE_PROCESS_KILL 6

/* Requests of remote_handle_control and remote_handle64_control. */
#define DSPRPC_CONTROL_LATENCY 1
#define DSPRPC_GET_DSP_INFO 2
#define RPC_PM_QOS 1

/* Attributes of DSPRPC_GET_DSP_INFO. */
#define UNSIGNED_PD_SUPPORT 1
#define ARCH_VER 6

/* The DSP finds the mapping with HAP_mmap_get, and both sides keep their own caches right. */
#define FASTRPC_MAP_FD 2
/* Likewise, but it takes no address on the DSP until that calls HAP_mmap. */
#define FASTRPC_MAP_FD_DELAYED 3

#define RPCMEM_HEAP_ID_SYSTEM 25
#define RPCMEM_DEFAULT_FLAGS 1

/* Codes that the DSP raises are these plus DSP_AEE_EOFFSET. */
#define DSP_AEE_EOFFSET 0x80000400
#define AEE_ENOMEMORY 0x02
#define AEE_EUNABLETOLOAD 0x06
#define AEE_EBADSTATE 0x0D
#define AEE_EBADPARM 0x0E
#define AEE_EUNSUPPORTED 0x14
#define AEE_EITEMBUSY 0x20
#define AEE_ENOSUCHSYMBOL 0x42
#define AEE_ECONNREFUSED 0x72

/* Codes that only the host raises. */
#define AEE_ENOSUCH 39
#define AEE_EINTERRUPTED 46
#define AEE_ECONNRESET 104

typedef uint64_t remote_handle64;

typedef struct remote_buf {
    void *pv;
    size_t nLen;
} remote_buf;

typedef union remote_arg {
    remote_buf buf;
    remote_handle64 h64;
} remote_arg;

struct remote_rpc_thread_params {
    int domain;
    int prio;
    int stack_size;
};

struct remote_rpc_control_unsigned_module {
    int domain;
    int enable;
};

struct remote_rpc_process_clean_params {
    int domain;
};

struct remote_rpc_control_latency {
    uint32_t enable;
    uint32_t latency;
};

struct remote_dsp_capability {
    uint32_t domain;
    uint32_t attribute_ID;
    uint32_t capability;
};

typedef int (*remote_session_control_fn)(uint32_t request, void *data, uint32_t len);
typedef int (*remote_handle_control_fn)(uint32_t request, void *data, uint32_t len);
typedef int (*remote_handle64_open_fn)(const char *uri, remote_handle64 *handle);
typedef int (*remote_handle64_invoke_fn)(remote_handle64 handle, uint32_t scalars, remote_arg *args);
typedef int (*remote_handle64_control_fn)(remote_handle64 handle, uint32_t request, void *data, uint32_t len);
typedef int (*remote_handle64_close_fn)(remote_handle64 handle);
typedef int (*fastrpc_mmap_fn)(int domain, int fd, void *address, int offset, size_t len, uint32_t flags);
typedef int (*fastrpc_munmap_fn)(int domain, int fd, void *address, size_t len);
typedef void (*rpcmem_init_fn)(void);
typedef void *(*rpcmem_alloc_fn)(int heap, uint32_t flags, int size);
typedef void *(*rpcmem_alloc2_fn)(int heap, uint32_t flags, size_t size);
typedef int (*rpcmem_to_fd_fn)(void *address);
typedef void (*rpcmem_free_fn)(void *address);
