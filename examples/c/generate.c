/* Continues a prompt with a language model's likeliest tokens. A state keeps the cache, and makes the mask.
 *
 *     strop compile model.onnx -o libmodel.a
 *     cc -std=c99 -Wall -Wextra -Wpedantic -Werror -I. generate.c libmodel.a -pthread -o generate
 *     ./generate 20  1 4093 198
 *
 * The first argument is the number of tokens to make, and the others are the prompt's. It prints one token on each line.
 * The model's first input must take the tokens as int64, and its first output must give the logits as float32.
 */
#include <stdio.h>
#include <stdlib.h>

#include "model.h"

static int fail(const char *problem) {
    fprintf(stderr, "generate: %s\n", problem);
    return 1;
}

static int64_t likeliest(const model_result *logits) {
    const float *scores = logits->data;
    int64_t best = 0;
    for (int64_t token = 1; token < logits->shape[logits->rank - 1]; token++)
        if (scores[token] > scores[best]) best = token;
    return best;
}

int main(int argc, char **argv) {
    if (argc < 3) return fail("give the number of tokens to make, and then those of the prompt");
    int count = argc - 2;
    int64_t *tokens = malloc(count * sizeof *tokens);
    if (!tokens) return fail("out of memory");
    for (int i = 0; i < count; i++) tokens[i] = atoll(argv[i + 2]);

    model_handle *handle = NULL;
    model_state *state = NULL;
    int status = model_try_create(0, &handle);
    if (!status) status = model_state_create(0, &state);

    /* The entries that stay zero are the state's to fill. */
    static model_input_buffer inputs[model_INPUT_COUNT];
    static model_result results[model_OUTPUT_COUNT];
    for (int left = atoi(argv[1]); left > 0 && !status; left--) {
        inputs[0] = (model_input_buffer){tokens, count * sizeof *tokens, 2, {1, count}};
        status = model_state_run(handle, state, inputs, results, 1);
        if (status) break;
        tokens[0] = likeliest(&results[0]);
        count = 1;
        printf("%lld\n", (long long)tokens[0]);
    }

    model_state_destroy(state);
    model_destroy(handle);
    free(tokens);
    return status ? fail(model_error_text(status)) : 0;
}
