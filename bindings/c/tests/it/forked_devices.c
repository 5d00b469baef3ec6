// Devices in forked children, and with no stderr. Usage: forked_devices DEVICE... | closed

#include "fork.h"

struct squaring {
    hvd_device *device;
    hvd_prepared *prepared;
    hvd_device_buffer *buffer;
};

// Enough values for the CPU to share among its threads.
enum { ROWS = 1024, COLUMNS = 64 };

static struct squaring open_squaring(const char *name) {
    struct squaring it;
    hvd_shape shape = {.tokens = ROWS, .heads = 1, .channels = COLUMNS};
    hvd_tensor x = hvd_dense(0, 0, HVD_F32, &shape);
    hvd_operation square = HVD_OPERATION(HVD_OP_MULTIPLY, .operands = {x, x}, .output = x);
    GIVES(HVD_OK, hvd_device_open(name, NULL, &it.device, &message));
    GIVES(HVD_OK, hvd_device_prepare(it.device, &square, 1, &it.prepared, &message));
    GIVES(HVD_OK, hvd_device_allocate(it.device, ROWS * COLUMNS * sizeof(float), &it.buffer, &message));
    return it;
}

static void check_squaring(struct squaring it) {
    void *data;
    GIVES(HVD_OK, hvd_device_buffer_map(it.buffer, HVD_MAP_WRITE, &data, &message));
    *(float *)data = 3;
    hvd_device_buffer_unmap(it.buffer);
    GIVES(HVD_OK, hvd_device_run(it.prepared, &it.buffer, 1, NULL, 0, &message));
    GIVES(HVD_OK, hvd_device_buffer_map(it.buffer, HVD_MAP_READ, &data, &message));
    CHECK(*(float *)data == 9);
    hvd_device_buffer_unmap(it.buffer);
}

static void close_squaring(struct squaring it) {
    hvd_prepared_close(it.prepared);
    hvd_device_buffer_close(it.buffer);
    hvd_device_close(it.device);
}

static void reopen_in_child(const char *name) {
    hvd_device *device;
    hvd_gpu *gpu;
    if (strcmp(name, "gpu") == 0) {
        REFUSED(HVD_UNAVAILABLE, hvd_device_open(name, NULL, &device, &message));
        REFUSED(HVD_UNAVAILABLE, hvd_gpu_open(NULL, &gpu, &message));
    } else if (strcmp(name, "qemu") == 0) {
        REFUSED(HVD_ENGINE, hvd_device_open(name, NULL, &device, &message));
    } else {
        check_squaring(open_squaring(name));
    }
}

static void device(const char *name) {
    struct squaring it = open_squaring(name);
    hvd_device_buffer *buffer;
    void *data;
    check_squaring(it);
    IN_A_CHILD(
        REFUSED(HVD_INVALID, hvd_device_run(it.prepared, &it.buffer, 1, NULL, 0, &message));
        REFUSED(HVD_INVALID, hvd_device_allocate(it.device, 4, &buffer, &message));
        REFUSED(HVD_INVALID, hvd_device_buffer_map(it.buffer, HVD_MAP_WRITE, &data, &message));
        REFUSED(HVD_INVALID, hvd_device_self_test(it.device, NULL, &message));
        CHECK(*hvd_device_describe(it.device));
        close_squaring(it);
        reopen_in_child(name));
    check_squaring(it);
    close_squaring(it);
    IN_A_CHILD(reopen_in_child(name));
}

static void closed(void) {
    hvd_device *npu;
    hvd_device_buffer *buffer;
    GIVES(HVD_OK, hvd_device_open("model", NULL, &npu, &message));
    int kept = dup(STDERR_FILENO);
    close(STDERR_FILENO);
    hvd_status status = hvd_device_allocate(npu, 64, &buffer, &message);
    ssize_t written = write(STDERR_FILENO, "note", 4);
    dup2(kept, STDERR_FILENO);
    CHECK(status == HVD_OK && written < 0);
}

int main(int argc, char **argv) {
    alarm(PATIENCE);
    for (int index = 1; index < argc; index++)
        strcmp(argv[index], "closed") == 0 ? closed() : device(argv[index]);
    return failures != 0;
}
