/* Runs plans where there is no Python, as under qemu: `driver` lists the paths, and `driver PATH` reads cases from
 * standard input and writes their results to standard output. `plans.serialised` writes a case. */
#include <stdio.h>
#include <stdlib.h>

#include "core.h"

static int64_t number(void) {
    int64_t value;
    if (fread(&value, sizeof value, 1, stdin) != 1) exit(0);
    return value;
}

static void *array(int64_t *bytes) {
    void *data = malloc((*bytes = number()) + 1);
    if (fread(data, 1, *bytes, stdin) != (size_t)*bytes) exit(2);
    return data;
}

static const char *run_case(const char *path) {
    static cr_tensor tensors[256];
    static cr_step steps[256];
    static void *inputs[256];
    static int64_t input_bytes[256];
    int64_t tensor_count = number(), input_count = 0, bytes;
    for (cr_tensor *each = tensors; each < tensors + tensor_count; each++) {
        each->side = number(), each->type = number(), each->width = number();
        each->data = inputs[input_count] = array(&each->bytes);
        if (each->side != CR_CONSTANT) input_bytes[input_count++] = each->bytes;
    }
    int64_t step_count = number();
    for (cr_step *each = steps; each < steps + step_count; each++) {
        each->operation = number(), each->width = number();
        each->arguments = array(&bytes), each->count = bytes / 4;
    }
    cr_model *model;
    int32_t *outputs = array(&bytes);
    const char *problem = cr_load(path, tensors, tensor_count, steps, step_count, outputs, bytes / 4, &model);
    if (problem) return problem;
    int32_t *rows = array(&bytes);
    int64_t size = number();
    float *result = malloc(size * sizeof *result + 1);
    problem = cr_run(model, inputs, input_bytes, input_count, rows, bytes / 4, result, size, 2, 2, 30);
    fwrite(result, sizeof *result, size, stdout);
    return problem;
}

int main(int count, char **arguments) {
    if (count == 1) {
        for (int at = 0; cr_path(at); at++) puts(cr_path(at));
        return 0;
    }
    const char *problem;
    while (!(problem = run_case(arguments[1]))) continue;
    return fprintf(stderr, "%s\n", problem), 1;
}
