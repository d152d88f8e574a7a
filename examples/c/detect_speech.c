/* Runs Silero VAD on a stream of sound, and carries its state from run to run. The model branches on the sample rate.
 *
 *     strop compile silero_vad.onnx -o libmodel.a
 *     cc -std=c99 -Wall -Wextra -Wpedantic -Werror -I. detect_speech.c libmodel.a -pthread -o detect_speech
 *     ./detect_speech 16000 < sound.raw
 *
 * The standard input holds float32 samples of one channel, at 8000 or 16000 a second. For each 32 ms of them, one line
 * of output holds the probability of speech.
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "model.h"

#ifdef _WIN32
#include <fcntl.h>
#include <io.h>
#endif

enum { MOST_SAMPLES = 576, STATE_SIZE = 128 };

static int fail(const char *problem) {
    fprintf(stderr, "detect_speech: %s\n", problem);
    return 1;
}

int main(int argc, char **argv) {
    int64_t rate = argc == 2 ? atoi(argv[1]) : 0;
    if (rate != 8000 && rate != 16000) return fail("give the sample rate, 8000 or 16000");
    size_t fresh = (size_t)rate * 32 / 1000;
    size_t context = fresh / 8; /* each run also sees the end of the sound before */

#ifdef _WIN32
    _setmode(_fileno(stdin), _O_BINARY);
#endif
    model_handle *handle;
    int status = model_try_create(1, &handle);
    if (status) return fail(model_error_text(status));

    /* No output may overlap an input, so two states take turns. */
    static float sound[MOST_SAMPLES], states[2][2 * STATE_SIZE];
    for (int old = 0; fread(sound + context, sizeof *sound, fresh, stdin) == fresh; old = !old) {
        float speech;
        model_input_buffer inputs[] = {
            {sound, (context + fresh) * sizeof *sound, 2, {1, (int64_t)(context + fresh)}},
            {states[old], sizeof states[old], 3, {2, 1, STATE_SIZE}},
            {&rate, sizeof rate, 0, {0}},
        };
        model_output_buffer outputs[] = {
            {.data = &speech, .capacity = sizeof speech},
            {.data = states[!old], .capacity = sizeof states[!old]},
        };
        status = model_run_sized(handle, inputs, outputs);
        if (status) break;
        printf("%.6f\n", speech);
        memcpy(sound, sound + fresh, context * sizeof *sound);
    }
    model_destroy(handle);
    return status ? fail(model_error_text(status)) : 0;
}
