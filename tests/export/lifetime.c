/* Creating, running and destroying leaves no memory, mapping or thread behind. */
#define _POSIX_C_SOURCE 200112L
#include <assert.h>
#include <malloc.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "model.h"

static long status(const char *field) {
    char line[256];
    long value = -1;
    FILE *file = fopen("/proc/self/status", "r");
    while (fgets(line, sizeof line, file))
        if (!strncmp(line, field, strlen(field))) value = atol(line + strlen(field));
    fclose(file);
    return value;
}

static float input[model_INPUT_0_BYTES / 4], output[model_OUTPUT_0_BYTES / 4];

static void cycle(int times) {
    const void *inputs[] = {input};
    void *outputs[] = {output};
    for (int i = 0; i < times; i++) {
        model_handle *handle = model_create(3 - i % 3);
        assert(handle && !model_run(handle, inputs, outputs));
        model_destroy(handle);
    }
    /* The kernel still counts a thread for a moment after it has been joined. */
    struct timespec pause = {0, 1000000};
    for (int i = 0; status("Threads:") > 1 && i < 5000; i++) nanosleep(&pause, NULL);
}

int main(int argc, char **argv) {
    assert(argc == 2);
    cycle(3); /* the C library keeps threads' stacks for reuse */
    long mapped = status("VmSize:");
    size_t heap = mallinfo2().uordblks;
    cycle(atoi(argv[1]));
    printf("%ld %ld %ld\n", status("VmSize:") - mapped, (long)(mallinfo2().uordblks - heap), status("Threads:") - 1);
    return 0;
}
