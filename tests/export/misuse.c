/* Each mistake has its code, and leaves the handle usable. The model is `lookup`. */
#define _POSIX_C_SOURCE 200112L
#include <assert.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>
#include <sys/resource.h>

#include "model.h"

/* On a shared handle, a run is either refused or right. */
static void *contend(void *handle) {
    for (int i = 0; i < 200000; i++) {
        int64_t index[] = {i % 4, 0}, total = -1;
        float found[2];
        const void *inputs[] = {index, NULL};
        void *outputs[] = {found, &total};
        int status = model_run(handle, inputs, outputs);
        assert(status ? status == model_ERROR_BUSY && total == -1 : found[0] == 10 + i % 4 && total == i % 4);
    }
    return NULL;
}

int main(void) {
    const model_tensor *first = model_input(0), *last = model_output(1);
    assert(!strcmp(first->name, "index") && !strcmp(first->type, "int64") && first->rank == 1 && first->shape[0] == 2);
    assert(first->bytes == 16 && first->element_bytes == 8 && last->rank == 0 && last->bytes == 8);
    assert(!model_input(2) && !model_input(-1) && !model_output(2));
    assert(!strcmp(model_error_text(-1), "unknown status") && !strcmp(model_error_text(99), "unknown status"));

    model_handle *handle;
    assert(!model_create(-1) && model_try_create(1025, &handle) == model_ERROR_THREADS && !handle);
    assert(model_try_create(1, NULL) == model_ERROR_NULL);
    model_destroy(NULL);
    struct rlimit usual, tight;
    getrlimit(RLIMIT_AS, &usual);
    tight = usual, tight.rlim_cur = 4096;
    setrlimit(RLIMIT_AS, &tight);
    int status = model_try_create(1, &handle);
    setrlimit(RLIMIT_AS, &usual);
    assert(status == model_ERROR_MEMORY && !handle);

    handle = model_create(0);
    int64_t index[] = {1, 4, 0}, total;
    float found[2];
    const void *inputs[] = {index, NULL}, *absent[] = {NULL, NULL}, *askew[] = {(char *)index + 4, NULL};
    void *outputs[] = {found, &total}, *short_of_one[] = {found, NULL};
    assert(model_run(NULL, inputs, outputs) == model_ERROR_NULL && model_run(handle, NULL, outputs) == model_ERROR_NULL);
    assert(model_run(handle, absent, outputs) == model_ERROR_NULL);
    assert(model_run(handle, inputs, short_of_one) == model_ERROR_NULL);
    assert(model_run(handle, askew, outputs) == model_ERROR_ALIGNMENT);
    status = model_run(handle, inputs, outputs);
    assert(status >= model_ERROR_INPUT);
    printf("%s.", model_error_text(status));
    index[1] = -1;
    assert(model_run(handle, inputs, outputs) == model_OK && found[0] == 11 && found[1] == 13 && total == 0);

    pthread_t other;
    pthread_create(&other, NULL, contend, handle);
    contend(handle);
    pthread_join(other, NULL);
    model_destroy(handle);
    return 0;
}
