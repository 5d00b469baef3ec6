/* The HAP services of the DSP's image that HeteroVDiff uses. Hexagon's C enums take the smallest
 * integer that fits, so they appear here as sized integers. Functions appear as pointer types,
 * because they are imported weakly. */
#pragma once
#include <stdint.h>

/* Types of HAP_power_request_t. */
#define HAP_power_set_HVX 2
#define HAP_power_set_apptype 3
#define HAP_power_set_DCVS_v3 12
#define HAP_power_set_HMX 13
#define HAP_power_set_HMX_v2 14

#define HAP_POWER_COMPUTE_CLIENT_CLASS 4
#define HAP_DCVS_V2_POWER_SAVER_MODE 0x4
#define HAP_DCVS_V2_PERFORMANCE_MODE 0x10
#define HAP_DCVS_VCORNER_MAX 255
#define HAP_DCVS_EXP_VCORNER_MAX 0xFFFF

#define HAP_PROT_READ 1
#define HAP_PROT_WRITE 2

typedef struct HAP_core_params_t {
    uint8_t target_corner, min_corner, max_corner;
    uint32_t reserved[3];
} HAP_core_params_t;

typedef struct HAP_power_dcvs_v3_payload {
    uint8_t set_dcvs_enable, dcvs_enable, dcvs_option, set_latency;
    uint32_t latency;
    uint8_t set_core_params;
    HAP_core_params_t core_params;
    uint8_t set_bus_params;
    HAP_core_params_t bus_params;
    uint32_t reserved[7];
    uint8_t set_sleep_disable, sleep_disable;
} HAP_power_dcvs_v3_payload;

typedef struct HAP_power_hvx_payload {
    uint8_t power_up;
} HAP_power_hvx_payload;

typedef struct HAP_power_hmx_payload_v2 {
    uint8_t set_power, power_up, set_clock, pick_default;
    uint16_t target_corner, min_corner, max_corner;
    uint8_t perf_mode;
    uint32_t freq_mhz;
    uint32_t reserved[4];
} HAP_power_hmx_payload_v2;

typedef struct HAP_power_request_t {
    uint8_t type;
    union {
        uint8_t apptype;
        HAP_power_dcvs_v3_payload dcvs_v3;
        HAP_power_hvx_payload hvx;
        HAP_power_hvx_payload hmx;
        HAP_power_hmx_payload_v2 hmx_v2;
        uint64_t reserved[14];
    };
} HAP_power_request_t;

/* Opaque. Current SDKs need 160 bytes; the rest is room for later images. */
typedef struct compute_res_attr_t {
    uint64_t reserved[32];
} compute_res_attr_t;

typedef int (*HAP_power_set_fn)(void *client, HAP_power_request_t *request);
typedef int (*HAP_power_destroy_client_fn)(void *client);
typedef int (*sysmon_set_dcvs_v3_protected_bus_corners_fn)(HAP_power_request_t *request, uint8_t enable);
/* Returns -1 for failure. */
typedef void *(*HAP_mmap_fn)(void *address, int len, int protection, int flags, int fd, long offset);
typedef int (*HAP_munmap_fn)(void *address, int len);
typedef int (*HAP_mmap_get_fn)(int fd, void **address, uint64_t *physical);
typedef int (*HAP_mmap_put_fn)(int fd);
typedef uint64_t (*HAP_perf_get_time_us_fn)(void);

typedef int (*compute_resource_query_VTCM_fn)(uint32_t application, uint32_t *total, void *total_layout, uint32_t *available, void *available_layout);
typedef int (*compute_resource_attr_init_fn)(compute_res_attr_t *attr);
typedef int (*compute_resource_attr_set_vtcm_param_v2_fn)(compute_res_attr_t *attr, uint32_t size, uint32_t least_page, uint32_t least_size);
typedef int (*compute_resource_attr_set_hmx_param_fn)(compute_res_attr_t *attr, uint8_t enable);
typedef int (*compute_resource_attr_set_cache_mode_fn)(compute_res_attr_t *attr, uint8_t enable);
typedef int (*compute_resource_attr_set_release_callback_fn)(compute_res_attr_t *attr, int (*callback)(uint32_t id, void *state), void *state);
typedef int (*compute_resource_attr_get_vtcm_ptr_v2_fn)(compute_res_attr_t *attr, void **address, uint32_t *size);
/* Returns an id, or 0 for failure. */
typedef uint32_t (*compute_resource_acquire_fn)(compute_res_attr_t *attr, uint32_t timeout_us);
typedef int (*compute_resource_release_fn)(uint32_t id);
typedef int (*compute_resource_acquire_cached_fn)(uint32_t id, uint32_t timeout_us);
typedef int (*compute_resource_release_cached_fn)(uint32_t id);
typedef int (*compute_resource_update_priority_fn)(uint32_t id, uint16_t priority);
typedef int (*compute_resource_hmx_lock_fn)(uint32_t id);
typedef int (*compute_resource_hmx_unlock_fn)(uint32_t id);
