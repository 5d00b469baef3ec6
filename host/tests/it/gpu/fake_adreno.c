// An OpenCL library that poses as an Adreno in front of the real one, which must work on the CPU.
// Whatever is not defined here resolves to the real library, on which this one depends.
//
// FAKE_EXTENSIONS  what it lists
// FAKE_FAULTS      words: blind-import, unsigned-khronos, only-direct, nameless, silent-compiler,
//                  740, mixed-is-fast, all-are-fast
// FAKE_FOLDER      `log` there records calls, and the device is lost while `lost` exists
//                  While `frozen` exists no new kernel starts
//                  A line of `clock` gives a part of a program's name, the microseconds that its dispatches
//                  take, and the bytes that it spills

#define _GNU_SOURCE
#include <dlfcn.h>
#include <fnmatch.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum { OUT_OF_RESOURCES = -5, BUILD_FAILURE = -11, INVALID_VALUE = -30, PAGE = 4096, PADDING = 512 };
#define REAL(name) ((__typeof__(name) *)dlsym(RTLD_NEXT, #name))

static const char *in_folder(const char *name) {
    static _Thread_local char path[4096];
    snprintf(path, sizeof path, "%s/%s", getenv("FAKE_FOLDER"), name);
    return path;
}

static void record(const char *format, ...) {
    FILE *log = fopen(in_folder("log"), "a");
    va_list arguments;
    va_start(arguments, format);
    vfprintf(log, format, arguments);
    va_end(arguments);
    fclose(log);
}

static int fault(const char *name) { return strstr(getenv("FAKE_FAULTS"), name) != NULL; }
static int exists(const char *name) { return access(in_folder(name), F_OK) == 0; }
static int lost(void) { return exists("lost"); }

static int answer(const void *value, size_t bytes, size_t room, void *target, size_t *needed) {
    if (needed) *needed = bytes;
    if (target && room < bytes) return INVALID_VALUE;
    if (target) memcpy(target, value, bytes);
    return 0;
}

#define TEXT(text) answer(text, strlen(text) + 1, room, target, needed)
#define NUMBER(type, number) answer(&(type){number}, sizeof(type), room, target, needed)

int clGetDeviceInfo(void *device, uint32_t name, size_t room, void *target, size_t *needed) {
    switch (name) {
    case 0x1000: return NUMBER(uint64_t, 1 << 2);   // CL_DEVICE_TYPE: a GPU
    case 0x1023: return NUMBER(uint64_t, 32 << 10); // CL_DEVICE_LOCAL_MEM_SIZE
    case 0x102B: return fault("nameless") ? TEXT("QUALCOMM ") : fault("740") ? TEXT("QUALCOMM Adreno(TM) 740") : TEXT("QUALCOMM Adreno(TM) fake");
    case 0x1030: return TEXT(getenv("FAKE_EXTENSIONS"));
    case 0x1075: { // Which packed dot products are accelerated: signed, unsigned and mixed, twice.
        const uint32_t all = fault("all-are-fast"), mixed = all || fault("mixed-is-fast");
        const uint32_t flags[] = {all, mixed, mixed, all, mixed, mixed};
        return answer(flags, sizeof flags, room, target, needed);
    }
    case 0x40A0: return NUMBER(size_t, PADDING);
    case 0x40A1: return NUMBER(size_t, PAGE);
    default: return REAL(clGetDeviceInfo)(device, name, room, target, needed);
    }
}

void *clCreateContext(const intptr_t *properties, uint32_t count, void *const *devices, void *notify, void *data, int *error) {
    for (; properties && *properties; properties += 2) record("context %lX=%lX\n", properties[0], properties[1]);
    return REAL(clCreateContext)(NULL, count, devices, notify, data, error);
}

typedef struct {
    uint32_t allocation_type, host_cache_policy;
    int descriptor;
    void *address;
} ExtendedPointer;

// An import maps the descriptor anew, so a wrong one cannot work.
void *clCreateBuffer(void *context, uint64_t flags, size_t bytes, void *host, int *error) {
    const uint64_t extended = 1 << 29;
    if (flags & extended) {
        const ExtendedPointer *pointer = host;
        const int fits = (uintptr_t)pointer->address % PAGE == 0 && lseek(pointer->descriptor, 0, SEEK_END) >= (off_t)(bytes + PADDING);
        record("import flags=%lX type=%X policy=%X fd=%d address=%p bytes=%zu\n", flags, pointer->allocation_type,
               pointer->host_cache_policy, pointer->descriptor, pointer->address, bytes);
        host = mmap(NULL, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | (fault("blind-import") ? MAP_ANONYMOUS : 0), pointer->descriptor, 0);
        if (!fits || host == MAP_FAILED) return *error = INVALID_VALUE, NULL;
    } else {
        record("buffer bytes=%zu\n", bytes);
    }
    return REAL(clCreateBuffer)(context, flags & ~extended, bytes, host, error);
}

// The dot products as their specifications define them. Qualcomm's is signed by unsigned.
static const char DEFINITIONS[] =
    "#define FAKE static __attribute__((noinline)) int\n"
    "FAKE fake_dot(int4 a, int4 b) { a *= b; return a.x + a.y + a.z + a.w; }\n"
    "FAKE fake_su(uint a, uint b) { return fake_dot(convert_int4(as_char4(a)), convert_int4(as_uchar4(b))); }\n"
    "FAKE fake_ss(uint a, uint b) { return fake_dot(convert_int4(as_char4(a)), convert_int4(%s(b))); }\n"
    "#define dot_4x8packed_ss_int fake_ss\n"
    "#define dot_4x8packed_su_int fake_su\n"
    "#define dot_acc_sat_4x8packed_ss_int(a, b, sum) add_sat(fake_ss(a, b), sum)\n"
    "#define dot_acc_sat_4x8packed_su_int(a, b, sum) add_sat(fake_su(a, b), sum)\n"
    "#define qcom_dot8_acc(a, b, sum) add_sat(fake_su(a, b), sum)\n"
    "%.*s";

typedef struct {
    char part[64];
    uint64_t microseconds, spilled;
} Script;

// The first line of `clock` that matches `name`, or zeros.
static Script script_for(const char *name) {
    Script line, found = {0};
    FILE *clock = fopen(in_folder("clock"), "r");
    while (clock && !found.microseconds && fscanf(clock, "%63s %lu %lu", line.part, &line.microseconds, &line.spilled) == 3)
        if (strstr(name, line.part)) found = line;
    if (clock) fclose(clock);
    return found;
}

void *clCreateProgramWithSource(void *context, uint32_t count, const char **sources, const size_t *lengths, int *error) {
    const int length = lengths[0];
    char *name = strndup(sources[0] + 3, strcspn(sources[0] + 3, ":")), *source;
    record("compile %s\n", name);
    const int is_variant = fnmatch("*[0-9]x[0-9]*", name, 0) == 0;
    const int refused = fault("only-direct") && is_variant && !strstr(name, "direct") && !strstr(name, "float") && !script_for(name).microseconds;
    if (refused) source = strdup("#error the fake refuses this variant");
    else if (!memmem(sources[0], length, "#pragma OPENCL EXTENSION", 24)) source = strndup(sources[0], length);
    else if (asprintf(&source, DEFINITIONS, fault("unsigned-khronos") && !strstr(name, "qualcomm") ? "as_uchar4" : "as_char4", length, sources[0]) < 0) abort();
    // Unrolled, these stand-ins would only take long to compile.
    for (char *at = source; (at = strstr(at, "#pragma unroll ")); at++) memcpy(at + 15, at[16] == '\n' ? "1" : " 1", at[16] == '\n' ? 1 : 2);
    void *program = REAL(clCreateProgramWithSource)(context, count, (const char **)&source, NULL, error);
    free(source);
    free(name);
    return program;
}

int clBuildProgram(void *program, uint32_t count, void *const *devices, const char *options, void *notify, void *data) {
    record("options %s\n", options);
    if (fault("silent-compiler")) return BUILD_FAILURE;
    // The real driver has only OpenCL C 1.2, and these tests are not about its optimiser.
    options = strstr(options, "-DUSE_IMAGES") ? "-w -cl-opt-disable -DUSE_IMAGES" : "-w -cl-opt-disable";
    return REAL(clBuildProgram)(program, count, devices, options, notify, data);
}

// A binary is the source, which is quicker to make than a real one.
int clGetProgramInfo(void *program, uint32_t name, size_t room, void *target, size_t *needed) {
    enum { SOURCE = 0x1164, BINARY_SIZES = 0x1165, BINARIES = 0x1166 };
    size_t bytes = 0;
    REAL(clGetProgramInfo)(program, SOURCE, 0, NULL, &bytes);
    if (name == BINARY_SIZES) return NUMBER(size_t, bytes);
    if (name == BINARIES && target) return REAL(clGetProgramInfo)(program, SOURCE, bytes, *(void **)target, NULL);
    if (name == BINARIES) return NUMBER(void *, NULL);
    return REAL(clGetProgramInfo)(program, name, room, target, needed);
}

void *clCreateProgramWithBinary(void *context, uint32_t count, void *const *devices, const size_t *lengths, const char **binaries,
                                int *statuses, int *error) {
    record("load\n");
    return REAL(clCreateProgramWithSource)(context, 1, binaries, NULL, error);
}

int clGetKernelInfo(void *kernel, uint32_t name, size_t room, void *target, size_t *needed);

// A source's first comment names its program.
static Script script_of(void *kernel) {
    if (!exists("clock")) return (Script){0};
    void *program;
    size_t bytes;
    clGetKernelInfo(kernel, 0x1194, sizeof program, &program, NULL); // CL_KERNEL_PROGRAM
    REAL(clGetProgramInfo)(program, 0x1164, 0, NULL, &bytes);
    char source[bytes];
    REAL(clGetProgramInfo)(program, 0x1164, bytes, source, NULL);
    *strstr(source, ": generated") = 0;
    return script_for(strstr(source, "// "));
}

int clGetKernelWorkGroupInfo(void *kernel, void *device, uint32_t name, size_t room, void *target, size_t *needed) {
    if (name == 0x11B4) return NUMBER(uint64_t, script_of(kernel).spilled); // CL_KERNEL_PRIVATE_MEM_SIZE
    return REAL(clGetKernelWorkGroupInfo)(kernel, device, name, room, target, needed);
}

// The latest slices. The first of a scripted dispatch takes all of its time.
enum { SLICES = 256 };
static struct {
    void *event;
    uint64_t is_scripted, nanoseconds;
} slices[SLICES];
static uint32_t slice_count, first_group;

int clSetKernelArg(void *kernel, uint32_t index, size_t bytes, const void *value) {
    if (index == 0) first_group = *(const uint32_t *)value;
    return REAL(clSetKernelArg)(kernel, index, bytes, value);
}

static void note_slice(void *kernel, void *event) {
    const Script script = script_of(kernel);
    if (script.microseconds) record("run %s\n", script.part);
    slices[slice_count++ % SLICES] = (__typeof__(*slices)){event, script.microseconds, first_group ? 0 : 1000 * script.microseconds};
}

int clGetEventProfilingInfo(void *event, uint32_t name, size_t room, void *target, size_t *needed) {
    uint32_t age = 1;
    while (age < SLICES && slices[(slice_count - age) % SLICES].event != event) age++;
    const __typeof__(*slices) slice = slices[(slice_count - age) % SLICES];
    if (slice.event == event && slice.is_scripted) return NUMBER(uint64_t, name == 0x1283 ? slice.nanoseconds : 0); // The end
    return REAL(clGetEventProfilingInfo)(event, name, room, target, needed);
}

int clGetCommandQueueInfo(void *queue, uint32_t name, size_t room, void *target, size_t *needed);
void *clCreateUserEvent(void *context, int *error);
int clSetUserEventStatus(void *event, int status);

static void *thaw(void *gate) {
    record("frozen\n");
    while (exists("frozen")) usleep(10000);
    clSetUserEventStatus(gate, 0);
    return NULL;
}

// As on a real device, the calls return and only the queue stands still.
int clEnqueueNDRangeKernel(void *queue, void *kernel, uint32_t rank, const size_t *offset, const size_t *items, const size_t *lanes,
                           uint32_t count, void *const *after, void **event) {
    void *context, *gate;
    pthread_t thread;
    if (exists("frozen")) {
        clGetCommandQueueInfo(queue, 0x1090, sizeof context, &context, NULL); // CL_QUEUE_CONTEXT
        gate = clCreateUserEvent(context, NULL), after = &gate, count = 1;
        pthread_create(&thread, NULL, thaw, gate);
    }
    const int status = REAL(clEnqueueNDRangeKernel)(queue, kernel, rank, offset, items, lanes, count, after, event);
    if (status == 0 && event) note_slice(kernel, *event);
    return status;
}

// A lost device fails every wait and every release.
int clWaitForEvents(uint32_t count, void *const *events) {
    const int status = REAL(clWaitForEvents)(count, events);
    return lost() ? OUT_OF_RESOURCES : status;
}

#define RELEASE(name) int name(void *object) { return lost() ? OUT_OF_RESOURCES : REAL(name)(object); }
RELEASE(clReleaseEvent)
RELEASE(clReleaseMemObject)
RELEASE(clReleaseKernel)
RELEASE(clReleaseProgram)
RELEASE(clReleaseCommandQueue)
RELEASE(clReleaseContext)
