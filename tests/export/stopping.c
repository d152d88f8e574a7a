/* Fixed shapes keep the simple run, whatever happens inside. The models are `DOUBLING` and `NOISY`.
 * It writes the outputs of the first two runs after a seed of 7.
 */
#include <assert.h>
#include <pthread.h>
#include <sched.h>
#include <stdio.h>
#include <string.h>

#include "doubling.h"
#include "noisy.h"

static float x[doubling_INPUT_0_BYTES / sizeof(float)], y[4];
static const void *inputs[] = {x};
static void *outputs[] = {y};
static int has_ended;

static void *keep_stopping(void *handle) {
    while (!__atomic_load_n(&has_ended, __ATOMIC_ACQUIRE)) {
        doubling_stop(handle);
        sched_yield();
    }
    return NULL;
}

static void stop_an_endless_loop(void) {
    doubling_handle *handle = doubling_create(2);
    pthread_t stopper;
    pthread_create(&stopper, NULL, keep_stopping, handle);
    int status = doubling_run(handle, inputs, outputs);
    __atomic_store_n(&has_ended, 1, __ATOMIC_RELEASE);
    pthread_join(stopper, NULL);
    assert(status == doubling_ERROR_STOPPED && strstr(doubling_error_text(status), "stopped"));

    x[3] = 4;
    doubling_stop(handle); /* no run is under way */
    doubling_stop(NULL);
    assert(!doubling_run(handle, inputs, outputs) && y[3] == 128);
    assert(!doubling_set_memory_limit(handle, 1) && doubling_run(handle, inputs, outputs) == doubling_ERROR_TOO_LARGE);
    doubling_destroy(handle);
}

static void draw(void) {
    noisy_handle *first = noisy_create(1), *second = noisy_create(2);
    float earlier[4];
    assert(!noisy_run(first, inputs, outputs));
    memcpy(earlier, y, sizeof y);
    assert(!noisy_run(second, inputs, outputs) && memcmp(earlier, y, sizeof y));

    assert(!noisy_seed(second, 7));
    for (int run = 0; run < 2; run++) {
        assert(!noisy_run(second, inputs, outputs));
        fwrite(y, 1, sizeof y, stdout);
    }
    noisy_destroy(first);
    noisy_destroy(second);
}

int main(void) {
    stop_an_endless_loop();
    draw();
    return 0;
}
