/* Each mistake with sizes has its code, and leaves the handle usable. The model is `PAIRS`. */
#define _POSIX_C_SOURCE 200112L
#include <assert.h>
#include <string.h>
#include <sys/resource.h>

#include "model.h"

static float a[4096 * 2] = {1, 2, 3, 4}, b[4096 * 2] = {1, 0, 0, 1}, y[4096 * 2];
static model_input_buffer inputs[2];
static model_output_buffer output;
static model_handle *handle;

static void set_rows(int64_t rows) {
    inputs[0] = (model_input_buffer){a, (size_t)rows * 8, 2, {rows, 2}};
    inputs[1] = (model_input_buffer){b, (size_t)rows * 8, 2, {rows, 2}};
    output = (model_output_buffer){.data = y, .capacity = sizeof y};
}

/* Expect this of a run, and then that a right one works. */
static void expect(int status, const char *words) {
    int found = model_run_sized(handle, inputs, &output);
    assert(found == status || (status == model_ERROR_SHAPE && found < status));
    assert(strstr(model_error_text(found), words));
    set_rows(2);
    assert(!model_run_sized(handle, inputs, &output) && y[0] == 10 && y[3] == 25);
    assert(output.rank == 2 && output.shape[0] == 2 && output.shape[1] == 2 && output.bytes == 16);
}

int main(void) {
    assert(model_input(0)->shape[0] == -1 && model_input(0)->shape[1] == 2 && model_input(0)->bytes == 0);
    assert(model_output(0)->shape[0] == -1 && model_INPUT_1_RANK == 2 && model_MAX_RANK == 2);
    assert(!strcmp(model_error_text(-99), "unknown status") && !strcmp(model_error_text(0), "success"));
    handle = model_create(2);
    assert(model_run_sized(NULL, inputs, &output) == model_ERROR_NULL);
    assert(model_run_sized(handle, NULL, &output) == model_ERROR_NULL);
    assert(model_output_shapes(handle, inputs, NULL) == model_ERROR_NULL);

    set_rows(0), inputs[0].data = NULL, output = (model_output_buffer){0};
    expect(model_OK, "success");
    inputs[1].rank = 1;
    expect(model_ERROR_SHAPE, "input 'b' must have rank 2 and shape [rows*/, 2]");
    inputs[0].shape[1] = 3;
    expect(model_ERROR_SHAPE, "input 'a' must have");
    inputs[0].shape[0] = -2;
    expect(model_ERROR_SHAPE, "input 'a' must have");
    inputs[1].shape[0] = 3;
    expect(model_ERROR_SHAPE, "b.shape[0]");
    inputs[0].bytes = 32;
    expect(model_ERROR_BYTES, "bytes");
    inputs[0].data = NULL;
    expect(model_ERROR_NULL, "null");
    output.data = (char *)y + 1;
    expect(model_ERROR_ALIGNMENT, "multiple");
    set_rows(3), output.capacity = 23;
    assert(model_run_sized(handle, inputs, &output) == model_ERROR_CAPACITY && output.bytes == 24);
    expect(model_ERROR_CAPACITY, "capacity");
    for (int bits = 24; bits < 63; bits++) {
        inputs[0].shape[0] = inputs[1].shape[0] = (int64_t)1 << bits;
        expect(model_ERROR_TOO_LARGE, "memory limit");
    }

    /* 4,096 rows need 64 MiB of working memory. */
    assert(!model_set_memory_limit(handle, 1 << 20));
    set_rows(4096);
    assert(model_reserve(handle, inputs) == model_ERROR_TOO_LARGE);
    expect(model_ERROR_TOO_LARGE, "memory limit");
    assert(!model_set_memory_limit(handle, SIZE_MAX));

    struct rlimit usual, tight;
    getrlimit(RLIMIT_AS, &usual);
    tight = usual, tight.rlim_cur = 4096;
    set_rows(4096), inputs[0].data = NULL, output = (model_output_buffer){0};
    setrlimit(RLIMIT_AS, &tight);
    int measured = model_output_shapes(handle, inputs, &output);
    inputs[0].shape[0] = inputs[1].shape[0] = 16384; /* 1 GiB, which is beyond the room that a block has to grow */
    int reserved = model_reserve(handle, inputs);
    inputs[0].shape[0] = inputs[1].shape[0] = 4096;
    setrlimit(RLIMIT_AS, &usual);
    assert(!measured && output.bytes == sizeof y && reserved == model_ERROR_MEMORY);

    /* What is reserved stays, however many small runs follow. */
    assert(!model_reserve(handle, inputs));
    setrlimit(RLIMIT_AS, &tight);
    int status = 0;
    for (int64_t rows = 0; rows <= 100; rows++) {
        set_rows(rows < 100 ? rows : 4096);
        status |= model_run_sized(handle, inputs, &output);
    }
    setrlimit(RLIMIT_AS, &usual);
    assert(!status);
    model_destroy(handle);
    return 0;
}
