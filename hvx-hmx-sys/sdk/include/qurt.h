/* The QuRT services of the DSP's image that HeteroVDiff uses. Functions appear as pointer types,
 * because they are imported weakly. */
#pragma once
#include <stdint.h>

#define QURT_MEM_CACHE_FLUSH_INVALIDATE 2
#define QURT_MEM_CACHE_FLUSH_INVALIDATE_ALL 4
#define QURT_MEM_DCACHE 1

#define QURT_THREAD_ATTR_BUS_PRIO_DEFAULT 255
#define QURT_THREAD_ATTR_TIMETEST_ID_DEFAULT (-2)

typedef uint32_t qurt_thread_t;

typedef struct qurt_thread_attr_t {
    uint8_t name[16];
    uint8_t tcb_partition, stid;
    uint16_t priority;
    uint8_t flags, bus_priority;
    uint16_t timetest_id;
    uint32_t stack_size;
    void *stack_addr;
    uint16_t detach_state;
} qurt_thread_attr_t;

/* Opaque. */
typedef struct qurt_sem_t {
    uint64_t reserved[2];
} qurt_sem_t;

typedef int (*qurt_thread_create_fn)(qurt_thread_t *thread, qurt_thread_attr_t *attr, void (*entry)(void *), void *argument);
typedef int (*qurt_thread_join_fn)(qurt_thread_t thread, int *status);
typedef void (*qurt_thread_exit_fn)(int status);
typedef qurt_thread_t (*qurt_thread_get_id_fn)(void);
typedef int (*qurt_thread_get_priority_fn)(qurt_thread_t thread);
typedef int (*qurt_futex_wait_fn)(void *word, int expected);
typedef int (*qurt_futex_wake_fn)(void *word, int count);
typedef void (*qurt_sem_init_val_fn)(qurt_sem_t *semaphore, uint16_t count);
typedef void (*qurt_sem_destroy_fn)(qurt_sem_t *semaphore);
typedef int (*qurt_sem_add_fn)(qurt_sem_t *semaphore, uint32_t count);
typedef int (*qurt_sem_down_fn)(qurt_sem_t *semaphore);
/* Bits 7:0 are the version's two digits, such as 0x79. */
typedef int (*qurt_sysenv_get_arch_version_fn)(uint32_t *version);
/* Bits 15:8 count the 128-byte contexts. */
typedef int (*qurt_hvx_get_units_fn)(void);
typedef int (*qurt_mem_cache_clean_fn)(uint32_t address, uint32_t size, uint32_t operation, uint32_t cache);

/* The heap of the image's C library. */
typedef void *(*memalign_fn)(uint32_t alignment, uint32_t size);
typedef void (*free_fn)(void *address);
