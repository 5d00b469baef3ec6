/* The offsets and numbers that HeteroVDiff depends on, in the SDK's names. It is compiled for
 * Hexagon against our headers and, where there is an SDK, against the SDK's. */
#include <stddef.h>

#ifdef WITH_SDK
#include <AEEStdErr.h>
#include <HAP_compute_res.h>
#include <HAP_mem.h>
#include <HAP_power.h>
#include <qurt.h>
#include <remote.h>
#include <rpcmem.h>
#define CODE(name) ((name) & 0xFF)
#else
#include "fastrpc.h"
#include "hap.h"
#include "qurt.h"
#define CODE(name) (name)
#endif

#define IS(value, expected) _Static_assert((value) == (expected), #value " is not " #expected)
#define AT(type, field, offset, size) \
    IS(offsetof(type, field), offset); \
    IS(sizeof(((type *)0)->field), size)

IS(sizeof(remote_arg), 8);
AT(remote_arg, buf.pv, 0, 4);
AT(remote_arg, buf.nLen, 4, 4);
AT(remote_arg, h64, 0, 8);
AT(struct remote_rpc_control_unsigned_module, enable, 4, 4);
AT(struct remote_rpc_control_latency, latency, 4, 4);
AT(struct remote_dsp_capability, attribute_ID, 4, 4);
AT(struct remote_dsp_capability, capability, 8, 4);
IS(sizeof(struct remote_rpc_process_clean_params), 4);
IS(CDSP_DOMAIN_ID, 3);
IS(DSPRPC_CONTROL_UNSIGNED_MODULE, 2);
IS(FASTRPC_REMOTE_PROCESS_KILL, 6);
IS(DSPRPC_CONTROL_LATENCY, 1);
IS(DSPRPC_GET_DSP_INFO, 2);
IS(RPC_PM_QOS, 1);
IS(UNSIGNED_PD_SUPPORT, 1);
IS(ARCH_VER, 6);
IS(FASTRPC_MAP_FD, 2);
IS(FASTRPC_MAP_FD_DELAYED, 3);
IS(RPCMEM_HEAP_ID_SYSTEM, 25);
IS(RPCMEM_DEFAULT_FLAGS, 1);
IS(CODE(AEE_ENOMEMORY), 0x02);
IS(CODE(AEE_EUNABLETOLOAD), 0x06);
IS(CODE(AEE_EBADSTATE), 0x0D);
IS(CODE(AEE_EBADPARM), 0x0E);
IS(CODE(AEE_EUNSUPPORTED), 0x14);
IS(CODE(AEE_EITEMBUSY), 0x20);
IS(CODE(AEE_ENOSUCHSYMBOL), 0x42);
IS(CODE(AEE_ECONNREFUSED), 0x72);

/* Later SDKs may lengthen these, and the DSP reads what its own version defines. */
IS(sizeof(HAP_power_request_t) <= 120, 1);
IS(sizeof(compute_res_attr_t) <= 256, 1);
IS(sizeof(qurt_thread_attr_t) <= 36, 1);
IS(sizeof(qurt_sem_t) <= 16, 1);

AT(HAP_power_request_t, type, 0, 1);
AT(HAP_power_request_t, apptype, 8, 1);
AT(HAP_power_request_t, hvx.power_up, 8, 1);
AT(HAP_power_request_t, hmx.power_up, 8, 1);
AT(HAP_power_request_t, dcvs_v3.set_dcvs_enable, 8, 1);
AT(HAP_power_request_t, dcvs_v3.dcvs_enable, 9, 1);
AT(HAP_power_request_t, dcvs_v3.dcvs_option, 10, 1);
AT(HAP_power_request_t, dcvs_v3.set_core_params, 16, 1);
AT(HAP_power_request_t, dcvs_v3.core_params.target_corner, 20, 1);
AT(HAP_power_request_t, dcvs_v3.core_params.max_corner, 22, 1);
AT(HAP_power_request_t, dcvs_v3.set_bus_params, 36, 1);
AT(HAP_power_request_t, dcvs_v3.bus_params.target_corner, 40, 1);
AT(HAP_power_request_t, dcvs_v3.set_sleep_disable, 84, 1);
AT(HAP_power_request_t, dcvs_v3.sleep_disable, 85, 1);
AT(HAP_power_request_t, hmx_v2.set_clock, 10, 1);
AT(HAP_power_request_t, hmx_v2.target_corner, 12, 2);
AT(HAP_power_request_t, hmx_v2.max_corner, 16, 2);
AT(HAP_power_request_t, hmx_v2.perf_mode, 18, 1);
IS(HAP_power_set_HVX, 2);
IS(HAP_power_set_apptype, 3);
IS(HAP_power_set_DCVS_v3, 12);
IS(HAP_power_set_HMX, 13);
IS(HAP_power_set_HMX_v2, 14);
IS(HAP_POWER_COMPUTE_CLIENT_CLASS, 4);
IS(HAP_DCVS_V2_POWER_SAVER_MODE, 0x4);
IS(HAP_DCVS_V2_PERFORMANCE_MODE, 0x10);
IS(HAP_DCVS_VCORNER_MAX, 255);
IS(HAP_DCVS_EXP_VCORNER_MAX, 0xFFFF);
IS(HAP_PROT_READ | HAP_PROT_WRITE, 3);

AT(qurt_thread_attr_t, name, 0, 16);
AT(qurt_thread_attr_t, priority, 18, 2);
AT(qurt_thread_attr_t, bus_priority, 21, 1);
AT(qurt_thread_attr_t, timetest_id, 22, 2);
AT(qurt_thread_attr_t, stack_size, 24, 4);
AT(qurt_thread_attr_t, stack_addr, 28, 4);
IS(QURT_THREAD_ATTR_BUS_PRIO_DEFAULT, 255);
IS(QURT_THREAD_ATTR_TIMETEST_ID_DEFAULT, -2);
IS(QURT_MEM_CACHE_FLUSH_INVALIDATE, 2);
IS(QURT_MEM_CACHE_FLUSH_INVALIDATE_ALL, 4);
IS(QURT_MEM_DCACHE, 1);
