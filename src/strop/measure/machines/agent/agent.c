/* Strop's agent: it holds blocks of memory, and calls a host function that lies in one. Linux, little-endian.
 *
 * It prints a line with its version, and then serves requests from stdin. A request is four 64-bit words, and for some a
 * payload. Only DESCRIBE, RUN and READ_BUFFER have a reply: a status, a value, and on success that many bytes.
 *
 * A child does the serving. If a kernel kills it, the parent replies in its place and starts another, with no blocks.
 */
#define _GNU_SOURCE
#include <errno.h>
#include <poll.h>
#include <sched.h>
#include <signal.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/syscall.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>
#if defined(__x86_64__)
#include <cpuid.h>
#else
#include <sys/auxv.h>
#endif

typedef int64_t word;

enum { DESCRIBE, MAP, UNMAP, WRITE, FILL, PROTECT, POOL, RUN, RESET, READ_BUFFER };
enum { DONE, KILLED, FAILED };
enum { POISON = 0xFF, HUGE_PAGE = 2 << 20, MOST_BLOCKS = 1 << 14, LARGEST_FILE = 1 << 18, MOST_CPUS = 8192 };
enum { EXIT_RESET = 70, EXIT_NO_MEMORY = 71 };

struct request { word kind, block, a, b; };
struct block { char *mapping, *start; size_t mapped, size; };
struct range { word block, offset, size; };
/* Its lists follow it, in the order of their counts. `dims` are words, and the others are ranges. */
struct run { struct range main; word limit_us, warm_up_ns, laps, kernels, buffers, dims, fetched, margins; };
/* The reply to a run. The dims follow it as the run has left them, and then the fetched ranges. */
struct results { word nanoseconds, overrun_bytes, status, times[]; };

typedef word host_function(void *pool, char **buffers, word *dims);

/* The thread pool, which Strop generates. */
void *strop_pool_create(word threads);
void strop_pool_time(void *pool, word *kernel_times);
void strop_pool_stop(void *pool);
void strop_pool_free(void *pool);

static struct block blocks[MOST_BLOCKS];
static void *pool;
static char **buffers;           /* of the last run, which may have put the pool's memory in an output's place */
static int failure;              /* the first errno since the start, which every RUN then reports */
static volatile int *is_running; /* shared with the parent: whether a request has been read whole and awaits its reply */

static void *allocate(size_t size) {
    void *memory = calloc(size + 1, 1);
    if (!memory) _exit(EXIT_NO_MEMORY);
    return memory;
}

static void receive(void *into, size_t size) {
    for (ssize_t count; size; into = (char *)into + count, size -= count)
        if ((count = read(0, into, size)) <= 0) _exit(0);
}

static void *payload(size_t size) {
    void *memory = allocate(size);
    receive(memory, size);
    return memory;
}

static void transmit(const void *from, size_t size) {
    for (ssize_t count; size; from = (const char *)from + count, size -= count)
        if ((count = write(1, from, size)) <= 0) _exit(0);
}

static void reply(word status, word value) { transmit((word[]){status, value}, 2 * sizeof(word)); }

static void fail(int cause) { failure = failure ? failure : cause; }

static size_t round_up(size_t size, size_t unit) { return (size + unit - 1) / unit * unit; }

static word nanoseconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1000000000 + now.tv_nsec;
}

static char *locate(struct range range) {
    struct block *block = &blocks[range.block & (MOST_BLOCKS - 1)];
    if (block->mapping && range.offset >= 0 && range.size >= 0 && (size_t)(range.offset + range.size) <= block->size)
        return block->start + range.offset;
    fail(EINVAL);
    return NULL;
}

/* Zeroed and on a page, in huge pages if large. Or poisoned, between inaccessible pages, and ending at one. */
static void map(struct block *block, size_t size, int is_guarded) {
    size_t page = sysconf(_SC_PAGESIZE);
    int is_huge = !is_guarded && size >= HUGE_PAGE / 2;
    size_t usable = round_up(size, is_huge ? HUGE_PAGE : page);
    size_t margin = is_huge ? HUGE_PAGE : 16 * page;
    char *mapping = mmap(NULL, usable + 2 * margin, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (mapping == MAP_FAILED) { fail(errno); return; }
    char *start = is_huge ? (char *)round_up((size_t)mapping, HUGE_PAGE) : mapping + margin;
    if (usable && mprotect(start, usable, PROT_READ | PROT_WRITE)) { fail(errno); return; }
    if (is_huge) madvise(start, usable, MADV_HUGEPAGE);
    if (is_guarded) start = (char *)memset(start, POISON, usable) + usable - size;
    *block = (struct block){mapping, start, usable + 2 * margin, size};
}

static void unmap(struct block *block) {
    munmap(block->mapping, block->mapped);
    *block = (struct block){0};
}

static void protect(struct block *block, int is_code) {
    size_t slack = (size_t)block->start % sysconf(_SC_PAGESIZE);
    if (!block->size) return;
    if (is_code) __builtin___clear_cache(block->start, block->start + block->size);
    if (mprotect(block->start - slack, slack + block->size, PROT_READ | (is_code ? PROT_EXEC : 0))) fail(errno);
}

static void write_block(struct range range) {
    static char discarded[1 << 16];
    char *start = locate(range);
    if (start) { receive(start, range.size); return; }
    for (size_t left = range.size, count; left; left -= count)
        receive(discarded, count = left < sizeof discarded ? left : sizeof discarded);
}

static void fill(struct block *block, size_t period) {
    char *pattern = payload(period);
    if (period == 1 && block->size) memset(block->start, *pattern, block->size);
    for (size_t at = 0; period > 1 && at + period <= block->size; at += period) memcpy(block->start + at, pattern, period);
    free(pattern);
}

/* The pool's threads inherit the mask. If the system refuses it, they run wherever they did before. */
static void start_pool(word threads, cpu_set_t *processors, size_t mask_bytes) {
    if (pool) {
        strop_pool_stop(pool);
        strop_pool_free(pool);
    }
    sched_setaffinity(0, mask_bytes, processors);
    pool = strop_pool_create(threads);
    if (!pool) fail(ENOMEM);
}

static void set_alarm(word microseconds) {
    setitimer(ITIMER_REAL, &(struct itimerval){.it_value = {microseconds / 1000000, microseconds % 1000000}}, NULL);
}

/* Warm up, and then time either each of `laps` whole runs or, with no laps, each kernel of one run. */
static void measure(struct run *run, host_function *function, word *dims, struct results *results) {
    word began = nanoseconds();
    for (word now = began; now < began + run->warm_up_ns; now = nanoseconds()) function(pool, buffers, dims);
    word last = nanoseconds();
    for (word lap = 0; lap < run->laps; lap++) {
        results->status = function(pool, buffers, dims);
        word now = nanoseconds();
        results->times[lap] = now - last;
        last = now;
    }
    if (!run->laps) {
        strop_pool_time(pool, results->times);
        results->status = function(pool, buffers, dims);
        strop_pool_time(pool, NULL);
    }
    results->nanoseconds = nanoseconds() - began;
}

static word bytes_without_poison(struct range range) {
    word count = 0;
    for (char *at = locate(range), *end = at + range.size; at < end; at++)
        if (*at != (char)POISON) count++;
    return count;
}

static void execute(struct run *run) {
    struct range *given = (void *)(run + 1);
    word *dims = (void *)(given + run->buffers);
    struct range *fetched = (void *)(dims + run->dims);
    struct range *margins = fetched + run->fetched;

    word results_size = sizeof(struct results) + (run->laps ? run->laps : run->kernels) * sizeof(word);
    struct results *results = allocate(results_size);
    host_function *function = (host_function *)locate(run->main);
    free(buffers);
    buffers = allocate(run->buffers * sizeof *buffers);
    for (word at = 0; at < run->buffers; at++) buffers[at] = locate(given[at]);
    for (word at = 0; at < run->fetched + run->margins; at++) locate(fetched[at]);
    if (!pool) fail(EINVAL);
    if (failure) {
        reply(FAILED, failure);
    } else {
        *is_running = 1;
        set_alarm(run->limit_us);
        measure(run, function, dims, results);
        set_alarm(0);
        for (word at = 0; at < run->margins; at++) results->overrun_bytes += bytes_without_poison(margins[at]);
        word size = results_size + run->dims * sizeof(word);
        for (word at = 0; at < run->fetched; at++) size += fetched[at].size;
        *is_running = 0;
        reply(DONE, size);
        transmit(results, results_size);
        transmit(dims, run->dims * sizeof(word));
        for (word at = 0; at < run->fetched; at++) transmit(locate(fetched[at]), fetched[at].size);
    }
    free(results);
}

static void read_buffer(word number, word size) {
    reply(DONE, size);
    transmit(buffers[number], size);
}

/* The bits of XCR0 whose registers this process may not use. Linux wants to be asked for those of AMX. */
static unsigned refused_state;

static void request_matrix_unit(void) {
#if defined(__x86_64__)
    enum { REQUEST_STATE = 0x1023, TILE_DATA = 18 };
    if (syscall(SYS_arch_prctl, REQUEST_STATE, TILE_DATA)) refused_state = 1u << TILE_DATA;
#endif
}

/* What the processor says of itself, as lines of a name and numbers. Under an emulator the files tell of the host. */
static void describe_processor(FILE *out) {
#if defined(__x86_64__)
    unsigned leaves[] = {1, 7, 0x80000001, 0x80000002, 0x80000003, 0x80000004}, saved = 0, high;
    for (size_t at = 0; at < sizeof leaves / sizeof *leaves; at++) {
        for (unsigned subleaf = 0; subleaf < 2; subleaf++) {
            unsigned a = 0, b = 0, c = 0, d = 0;
            __get_cpuid_count(leaves[at], subleaf, &a, &b, &c, &d);
            fprintf(out, "cpuid%x.%u %u %u %u %u\n", leaves[at], subleaf, a, b, c, d);
            if (leaves[at] == 1 && c & bit_OSXSAVE) __asm__ volatile("xgetbv" : "=a"(saved), "=d"(high) : "c"(0));
        }
    }
    fprintf(out, "xcr0 %u\n", saved & ~refused_state);
#else
    fprintf(out, "auxv%d %lu\n", AT_HWCAP, getauxval(AT_HWCAP));
    fprintf(out, "auxv%d %lu\n", AT_HWCAP2, getauxval(AT_HWCAP2));
    unsigned long model = 0, has_cpuid = 1 << 11;
    if (getauxval(AT_HWCAP) & has_cpuid) {
        __asm__ volatile("mrs %0, midr_el1" : "=r"(model));
        fprintf(out, "midr %lu\n", model);
    }
#endif
    static cpu_set_t allowed[MOST_CPUS / CPU_SETSIZE];
    sched_getaffinity(0, sizeof allowed, allowed);
    fputs("cpus", out);
    for (int cpu = 0; cpu < MOST_CPUS; cpu++)
        if (CPU_ISSET_S(cpu, sizeof allowed, allowed)) fprintf(out, " %d", cpu);
}

/* The processor, and then the text of each file that is named. Both lists are separated by zero bytes. */
static void describe(char *paths, size_t size) {
    char *text;
    size_t length;
    FILE *out = open_memstream(&text, &length), *file;
    if (!out) _exit(EXIT_NO_MEMORY);
    describe_processor(out);
    for (char *path = paths; path < paths + size; path += strlen(path) + 1) {
        fputc(0, out);
        if (!(file = fopen(path, "r"))) continue;
        for (int count = 0, c; count < LARGEST_FILE && (c = fgetc(file)) > 0; count++) fputc(c, out);
        fclose(file);
    }
    fclose(out);
    reply(DONE, length);
    transmit(text, length);
    free(text);
}

static void serve(void) {
    for (struct request r;;) {
        receive(&r, sizeof r);
        struct block *block = &blocks[r.block & (MOST_BLOCKS - 1)];
        void *body = r.kind == DESCRIBE || r.kind == POOL || r.kind == RUN ? payload(r.a) : NULL;
        switch (r.kind) {
        case DESCRIBE: describe(body, r.a); break;
        case MAP: map(block, r.a, r.b); break;
        case UNMAP: unmap(block); break;
        case WRITE: write_block((struct range){r.block, r.a, r.b}); break;
        case FILL: fill(block, r.a); break;
        case PROTECT: protect(block, r.a); break;
        case POOL: start_pool(r.b, body, r.a); break;
        case RUN: execute(body); break;
        case READ_BUFFER: read_buffer(r.block, r.a); break;
        case RESET: _exit(EXIT_RESET);
        default:
            fputs("strop-agent: unknown request\n", stderr);
            _exit(1);
        }
        free(body);
    }
}

int main(void) {
    sigset_t none;
    sigemptyset(&none);
    sigprocmask(SIG_SETMASK, &none, NULL);
    signal(SIGALRM, SIG_DFL);
    signal(SIGCHLD, SIG_DFL);
    setrlimit(RLIMIT_CORE, &(struct rlimit){0, 0});
    request_matrix_unit();
    is_running = mmap(NULL, sizeof *is_running, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    if (is_running == MAP_FAILED) return EXIT_NO_MEMORY;
    dprintf(1, "\nstrop-agent %d\n", PROTOCOL);
    for (;;) {
        int life[2], status;
        pid_t child = pipe(life) ? -1 : fork();
        if (child < 0) {
            perror("strop-agent: fork");
            return 1;
        }
        if (!child) {
            prctl(PR_SET_PDEATHSIG, SIGKILL);
            serve();
        }
        close(life[1]);
        struct pollfd ends[] = {{0, POLLRDHUP, 0}, {life[0], POLLIN, 0}};
        while (poll(ends, 2, -1) < 0 && errno == EINTR) {}
        if (ends[0].revents) kill(child, SIGKILL);
        waitpid(child, &status, 0);
        close(life[0]);
        if (ends[0].revents) return 0;
        if (WIFEXITED(status) && WEXITSTATUS(status) == EXIT_RESET) continue;
        if (WIFEXITED(status)) return WEXITSTATUS(status);
        /* A death in the middle of a request or a reply has spoilt the stream. */
        if (!*is_running) return WTERMSIG(status) == SIGKILL ? EXIT_NO_MEMORY : 128 + WTERMSIG(status);
        *is_running = 0;
        reply(KILLED, WTERMSIG(status));
    }
}
