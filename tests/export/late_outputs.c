/* Outputs that only the run sizes, and faults in mid-run. The model is `SERIES`. */
#include <assert.h>
#include <string.h>

#include "model.h"

enum { STATES, LAST, PLACES, FILLED };

static float x[3] = {0, 2, 4}, last[3];
static int64_t turns, length, position;
static model_input_buffer inputs[4];
static model_output_buffer outputs[4];
static model_handle *handle;

static void reset(void) {
    turns = 3, length = 1, position = 1;
    inputs[0] = (model_input_buffer){x, sizeof x, 1, {3}};
    inputs[1] = (model_input_buffer){&turns, 8, 0, {0}};
    inputs[2] = (model_input_buffer){&length, 8, 1, {1}};
    inputs[3] = (model_input_buffer){&position, 8, 0, {0}};
    memset(outputs, 0, sizeof outputs);
    outputs[LAST] = (model_output_buffer){.data = last, .capacity = sizeof last};
}

static void check_results(void) {
    const float states[] = {-3, -1, 1, 3, 1, 1, 0, -2, -2}, filled[] = {2, 4, 6};
    const int64_t places[] = {1, 2};
    assert(outputs[STATES].shape[0] == 3 && outputs[STATES].shape[1] == 3 && outputs[STATES].bytes == sizeof states);
    assert(!memcmp(outputs[STATES].result, states, sizeof states));
    assert(outputs[LAST].result == last && !memcmp(last, states + 6, sizeof last));
    assert(outputs[PLACES].bytes == sizeof places && !memcmp(outputs[PLACES].result, places, sizeof places));
    assert(outputs[FILLED].bytes == sizeof filled && !memcmp(outputs[FILLED].result, filled, sizeof filled));
}

/* Expect this of a run, and then that a right one works. */
static void expect(int status, const char *words) {
    int found = model_run_sized(handle, inputs, outputs);
    assert(found == status || (status == model_ERROR_INPUT && found > status));
    assert(strstr(model_error_text(found), words) && !outputs[STATES].result && !outputs[LAST].result);
    reset();
    assert(!model_run_sized(handle, inputs, outputs));
    check_results();
}

int main(void) {
    assert(model_OUTPUT_0_IS_LATE && !model_OUTPUT_1_IS_LATE);
    handle = model_create(2);
    reset();
    assert(!model_output_shapes(handle, inputs, outputs) && !model_reserve(handle, inputs));
    assert(outputs[LAST].bytes == sizeof last && outputs[LAST].shape[0] == 3);
    assert(outputs[PLACES].bytes == 0 && outputs[PLACES].shape[0] == 1 && outputs[PLACES].shape[1] == -1);

    float room[9];
    outputs[STATES] = (model_output_buffer){.data = room, .capacity = sizeof room};
    assert(!model_run_sized(handle, inputs, outputs) && outputs[STATES].result == room);
    check_results();
    outputs[STATES].capacity--, room[8] = 7;
    assert(model_run_sized(handle, inputs, outputs) == model_ERROR_CAPACITY && room[8] == 7);
    check_results();
    turns = 0;
    assert(!model_run_sized(handle, inputs, outputs) && !outputs[STATES].bytes && !memcmp(last, x, sizeof x));

    inputs[0].data = outputs[FILLED].result;
    expect(model_ERROR_LENT, "Copy the result");
    outputs[LAST].capacity = 0;
    expect(model_ERROR_CAPACITY, "capacity");
    outputs[STATES] = (model_output_buffer){.data = (char *)room + 1, .capacity = 16};
    expect(model_ERROR_ALIGNMENT, "multiple");
    length = 2;
    expect(model_ERROR_INPUT, "'join'");
    length = -2;
    expect(model_ERROR_INPUT, "'fill' is negative");
    position = 3;
    expect(model_ERROR_INPUT, "'pick'");
    for (int bits = 38; bits < 63; bits++) {
        inputs[0].shape[0] = 1, inputs[0].bytes = 4, position = 0, length = (int64_t)1 << bits;
        expect(model_ERROR_TOO_LARGE, "memory limit");
    }
    assert(!model_set_memory_limit(handle, 1 << 20));
    turns = 100000;
    expect(model_ERROR_TOO_LARGE, "values that decide sizes");
    model_destroy(handle);
    return 0;
}
