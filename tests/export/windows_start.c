/* The little of MinGW's runtime that the tests' programs need. Zig would take a minute to build the whole of it. */
#include <fcntl.h>
#include <io.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <windows.h>

int main(int argc, char **argv);
__declspec(dllimport) int _configure_narrow_argv(int mode);

void __main(void) {}

void mainCRTStartup(void) {
    for (int stream = 0; stream < 3; stream++) _setmode(stream, _O_BINARY);
    _configure_narrow_argv(1);
    exit(main(__argc, __argv));
}

int fprintf(FILE *file, const char *format, ...) {
    va_list values;
    va_start(values, format);
    return __stdio_common_vfprintf(0, file, format, NULL, values);
}

int printf(const char *format, ...) {
    va_list values;
    va_start(values, format);
    return __stdio_common_vfprintf(0, stdout, format, NULL, values);
}

/* `assert` would otherwise open a window and wait. */
void _assert(const char *condition, const char *file, unsigned line) {
    fprintf(stderr, "%s:%u: %s\n", file, line, condition);
    _exit(3);
}
