/* Prints the least time for which any thread spun before it offered its core, in nanoseconds.
 * Time is a mock that moves only when it is read, so the answer does not depend on the machine's speed. */
#define _POSIX_C_SOURCE 200112L

#include <stdio.h>
#include <stdlib.h>
#include <time.h>

#include "m.h"

enum { TICK = 1000, ENOUGH_OFFERS = 20, SECOND = 1000000000 };

static __thread long now, last_offer;
static long least = SECOND;
static int offers;

int clock_gettime(clockid_t clock, struct timespec *time) {
    (void)clock;
    now += TICK;
    *time = (struct timespec){now / SECOND, now % SECOND};
    return 0;
}

int sched_yield(void) {
    if (now - last_offer < __atomic_load_n(&least, __ATOMIC_SEQ_CST))
        __atomic_store_n(&least, now - last_offer, __ATOMIC_SEQ_CST);
    last_offer = now;
    __atomic_fetch_add(&offers, 1, __ATOMIC_SEQ_CST);
    return 0;
}

int main(void) {
    const void *inputs[] = {calloc(1, m_INPUT_0_BYTES)};
    void *outputs[] = {malloc(m_OUTPUT_0_BYTES)};
    m_handle *handle = m_create(2);
    while (__atomic_load_n(&offers, __ATOMIC_SEQ_CST) < ENOUGH_OFFERS) {
        if (m_run(handle, inputs, outputs)) return 1;
        nanosleep(&(struct timespec){0, SECOND / 100}, NULL);
    }
    m_destroy(handle);
    printf("%ld\n", least);
    return 0;
}
