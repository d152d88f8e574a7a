/* Runs any model on raw tensors from files, and prints the median seconds of a run.
 *
 *     strop compile zoo:resnet18 -o libmodel.a
 *     cc -std=c99 -Wall -Wextra -Wpedantic -Werror -I. run_model.c libmodel.a -pthread -o run_model
 *     head -c 602112 /dev/zero > image.raw
 *     ./run_model 2 100 image.raw scores.raw
 */
#define _POSIX_C_SOURCE 200112L

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include "model.h"

#ifdef _WIN32
#include <malloc.h>
#include <windows.h>
#define release _aligned_free
#else
#define release free
#endif

static void fail(const char *subject, const char *problem) {
    fprintf(stderr, "%s: %s\n", subject, problem);
    exit(1);
}

static void *allocate(size_t bytes) {
    void *memory = NULL;
#ifdef _WIN32
    if (!(memory = _aligned_malloc(bytes, 64))) fail("run_model", "out of memory");
#else
    if (posix_memalign(&memory, 64, bytes)) fail("run_model", "out of memory");
#endif
    return memory;
}

static void describe(const char *role, const model_tensor *tensor) {
    fprintf(stderr, "  %s %s: %s[", role, tensor->name, tensor->type);
    for (size_t axis = 0; axis < tensor->rank; axis++) {
        fprintf(stderr, "%s%" PRId64, axis ? "," : "", tensor->shape[axis]);
    }
    fprintf(stderr, "], %zu bytes\n", tensor->bytes);
}

static void *read_tensor(const char *path, const model_tensor *tensor) {
    void *data = allocate(tensor->bytes);
    FILE *file = fopen(path, "rb");
    if (!file) fail(path, "cannot be opened");
    if (fread(data, 1, tensor->bytes, file) != tensor->bytes || fgetc(file) != EOF) fail(path, "has the wrong size");
    fclose(file);
    return data;
}

static void write_tensor(const char *path, const model_tensor *tensor, const void *data) {
    FILE *file = fopen(path, "wb");
    if (!file || fwrite(data, 1, tensor->bytes, file) != tensor->bytes || fclose(file)) fail(path, "cannot be written");
}

static double now(void) {
#ifdef _WIN32
    LARGE_INTEGER ticks, frequency;
    QueryPerformanceCounter(&ticks);
    QueryPerformanceFrequency(&frequency);
    return (double)ticks.QuadPart / (double)frequency.QuadPart;
#else
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return (double)time.tv_sec + (double)time.tv_nsec * 1e-9;
#endif
}

static int compare(const void *left, const void *right) {
    double a = *(const double *)left, b = *(const double *)right;
    return (a > b) - (a < b);
}

int main(int argc, char **argv) {
    if (argc != 3 + model_INPUT_COUNT + model_OUTPUT_COUNT || atoi(argv[2]) < 1) {
        fprintf(stderr, "usage: %s THREADS RUNS FILE..., with a file for each of:\n", argv[0]);
        for (int i = 0; i < model_INPUT_COUNT; i++) describe("input", model_input(i));
        for (int i = 0; i < model_OUTPUT_COUNT; i++) describe("output", model_output(i));
        return 2;
    }
    size_t runs = (size_t)atoi(argv[2]);
    char **input_paths = argv + 3, **output_paths = input_paths + model_INPUT_COUNT;

    model_handle *handle;
    int status = model_try_create(atoi(argv[1]), &handle);
    if (status) fail("cannot create the model", model_error_text(status));

    const void *inputs[model_INPUT_COUNT + 1] = {NULL}; /* a model may have no input, and C has no empty array */
    void *outputs[model_OUTPUT_COUNT];
    for (int i = 0; i < model_INPUT_COUNT; i++) inputs[i] = read_tensor(input_paths[i], model_input(i));
    for (int i = 0; i < model_OUTPUT_COUNT; i++) outputs[i] = allocate(model_output(i)->bytes);

    double *seconds = allocate(runs * sizeof *seconds);
    for (size_t run = 0; run < runs; run++) {
        double start = now();
        status = model_run(handle, inputs, outputs);
        seconds[run] = now() - start;
        if (status) fail("cannot run the model", model_error_text(status));
    }
    model_destroy(handle);

    qsort(seconds, runs, sizeof *seconds, compare);
    printf("%.9f\n", seconds[runs / 2]);
    release(seconds);
    for (int i = 0; i < model_INPUT_COUNT; i++) release((void *)inputs[i]);
    for (int i = 0; i < model_OUTPUT_COUNT; i++) {
        write_tensor(output_paths[i], model_output(i), outputs[i]);
        release(outputs[i]);
    }
    return 0;
}
