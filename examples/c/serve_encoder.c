/* Serves a text encoder, such as MiniLM, at any batch size and length from one library.
 *
 *     strop compile encoder.onnx -o libmodel.a
 *     cc -std=c99 -Wall -Wextra -Wpedantic -Werror -I. serve_encoder.c libmodel.a -pthread -o serve_encoder
 *     printf '101 7592 102\n101 102\n\n101 2088 999 102\n' | ./serve_encoder
 *
 * Each line of the standard input holds the token ids of one text, and an empty line ends a batch. For each text, one
 * line of output holds its embedding: the mean of its tokens' vectors.
 *
 * The model's inputs are int64[batch, length]: the ids and, optionally, a mask and token types, which are known by
 * their names. Its first output is float32[batch, length, width].
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "model.h"

enum { MOST_TEXTS = 256, MOST_TOKENS = 512 };

struct batch {
    size_t count, longest;
    size_t lengths[MOST_TEXTS];
    int64_t ids[MOST_TEXTS][MOST_TOKENS];
};

static void fail(const char *subject, const char *problem) {
    fprintf(stderr, "%s: %s\n", subject, problem);
    exit(1);
}

/* Returns 0 at the end of the input. Texts are cut to MOST_TOKENS, and batches are split at MOST_TEXTS. */
static int read_batch(struct batch *batch) {
    static char line[MOST_TOKENS * 32];
    batch->count = batch->longest = 0;
    while (batch->count < MOST_TEXTS && fgets(line, sizeof line, stdin)) {
        int last = strchr(line, '\n') ? '\n' : 0;
        while (last != '\n' && last != EOF) last = getchar(); /* what the buffer has no room for */
        size_t length = 0;
        for (char *word = strtok(line, " \r\n"); word && length < MOST_TOKENS; word = strtok(NULL, " \r\n")) {
            batch->ids[batch->count][length++] = strtoll(word, NULL, 10);
        }
        if (!length && batch->count) break;
        if (length > batch->longest) batch->longest = length;
        if (length) batch->lengths[batch->count++] = length;
    }
    return batch->count > 0;
}

/* Pads the texts with zeros to the length of the longest. */
static model_input_buffer input_for(const struct batch *batch, const char *name, int64_t *values) {
    int is_mask = strstr(name, "mask") != NULL;
    int is_types = strstr(name, "type") != NULL;
    for (size_t text = 0; text < batch->count; text++) {
        for (size_t token = 0; token < batch->longest; token++) {
            int is_zero = is_types || token >= batch->lengths[text];
            values[text * batch->longest + token] = is_zero ? 0 : is_mask ? 1 : batch->ids[text][token];
        }
    }
    return (model_input_buffer){
        .data = values,
        .bytes = batch->count * batch->longest * sizeof *values,
        .rank = 2,
        .shape = {(int64_t)batch->count, (int64_t)batch->longest},
    };
}

/* The outputs' buffers last from run to run. One that is too small says how much it needs. */
static int run(model_handle *handle, const model_input_buffer *inputs, model_output_buffer *outputs) {
    int status = model_run_sized(handle, inputs, outputs);
    if (status != model_ERROR_CAPACITY) return status;
    for (model_output_buffer *output = outputs; output < outputs + model_OUTPUT_COUNT; output++) {
        if (output->bytes <= output->capacity) continue;
        free(output->data);
        if (!(output->data = malloc(output->bytes))) fail("serve_encoder", "out of memory");
        output->capacity = output->bytes;
    }
    return model_run_sized(handle, inputs, outputs);
}

static void print_embeddings(const struct batch *batch, const model_output_buffer *vectors) {
    size_t width = (size_t)vectors->shape[2];
    for (size_t text = 0; text < batch->count; text++) {
        const float *first = (const float *)vectors->data + text * batch->longest * width;
        for (size_t column = 0; column < width; column++) {
            double sum = 0;
            for (size_t token = 0; token < batch->lengths[text]; token++) sum += first[token * width + column];
            printf("%.9g%c", sum / (double)batch->lengths[text], column + 1 < width ? ' ' : '\n');
        }
    }
    fflush(stdout);
}

int main(void) {
    static struct batch batch;
    static int64_t values[model_INPUT_COUNT][MOST_TEXTS * MOST_TOKENS];
    model_input_buffer inputs[model_INPUT_COUNT];
    model_output_buffer outputs[model_OUTPUT_COUNT] = {{0}};
    if (model_output(0)->rank != 3 || strcmp(model_output(0)->type, "float32")) {
        fail(model_output(0)->name, "is not float32[batch, length, width]");
    }

    model_handle *handle;
    int status = model_try_create(0, &handle);
    if (status) fail("cannot create the model", model_error_text(status));
    int has_refused = 0;
    while (read_batch(&batch)) {
        for (int i = 0; i < model_INPUT_COUNT; i++) inputs[i] = input_for(&batch, model_input(i)->name, values[i]);
        status = run(handle, inputs, outputs);
        if (status) {
            fprintf(stderr, "a batch was refused: %s\n", model_error_text(status)); /* the handle stays usable */
            has_refused = 1;
        } else {
            print_embeddings(&batch, &outputs[0]);
        }
    }
    model_destroy(handle);
    for (int i = 0; i < model_OUTPUT_COUNT; i++) free(outputs[i].data);
    return has_refused;
}
