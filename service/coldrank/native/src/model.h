/* A loaded plan, and what the files that run it share. */
#pragma once
#include <pthread.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdlib.h>
#include <string.h>

#include "core.h"

enum {
    TILE = 24,          /* candidates that go through all the steps together, so that their values stay in cache */
    PADDING = 64,       /* floats after each buffer, which a kernel may read and ignore */
    LINE = 64,          /* bytes of a cache line */
    MAX_WIDTH = 1 << 16, /* at this depth, sums of 8-bit products still fit in 32 bits */
    LOOKAHEAD = 3,      /* tiles: a lookup reads an item's codes, then their slots, then the embeddings */
};

typedef struct step step;
typedef struct worker worker;

/* Weights in the order and the precision in which a kernel reads them. */
typedef struct {
    int inputs, depth, panels; /* depth is in 32-bit words per column */
    bool nonnegative;          /* the input has passed a ReLU */
    void *weights;
    float *scales;   /* per column, for integer weights */
    int32_t *starts; /* per column: minus what the offset of the inputs adds to the sum */
} layer;

/* One precision's matrix product on one instruction set. */
typedef struct {
    bool (*pack)(layer *, const float *weights, int outputs);
    void (*multiply)(const step *, worker *, int rows);
    int block_rows;
} dense_kernel;

/* Runs any step but a matrix product on one instruction set. */
typedef void step_kernel(const step *, worker *, int rows);

typedef struct {
    const char *name;
    unsigned needs;
    step_kernel *steps;
    const dense_kernel *large_layers, *small_layers;
} path;

struct step {
    int32_t operation, width, count, *arguments;
    bool shared;   /* it has the same value for every candidate, so it runs once and has one row */
    size_t offset; /* of its buffer in a worker's values */
    size_t stride; /* floats between rows: 0 if shared, and 1 for a single column */
    size_t ring;   /* a lookup's offset in a worker's rings */
    const dense_kernel *kernel;
    layer layer;
};

struct cr_model {
    const path *path;
    cr_tensor *tensors;
    step *steps;
    int32_t *outputs;
    int tensor_count, step_count, output_count, input_count, large_layers;
    int64_t output_width;
    size_t value_count, ring_count, word_count, line_count; /* the sizes of a worker's arrays */
    size_t blocks;                                          /* that the matrix products of a tile compute */
    pthread_mutex_t lock;
    worker *idle; /* workers that no thread is using */
};

/* One thread's memory, and the tile that it is working on. */
struct worker {
    const cr_model *model;
    const char *const *data; /* by tensor */
    const int32_t *rows;     /* of the tile's candidates in the item tensors */
    int64_t first;           /* the tile's first candidate */
    int turn;                /* which part of a ring is the tile's */
    float *values;
    uint32_t *rings; /* per lookup and per tile ahead: codes at first, and then rows of the table */
    uint32_t *words; /* a layer's input in the layer's precision */
    const char **lines, **next_line, **last_line; /* memory that the next tiles will read */
    size_t lines_per_block;
    worker *next;
};

const path *find_path(const char *name);
void free_workers(cr_model *);

static inline size_t round_up(size_t count, size_t unit) { return (count + unit - 1) / unit * unit; }

static inline size_t row_bytes(const cr_tensor *tensor) {
    return (size_t)tensor->width * (tensor->type == CR_FLOAT16 ? 2 : 4);
}

/* Zeroed memory that starts on a cache line, or NULL. */
static inline void *allocate(size_t count, size_t size) {
    size_t bytes = round_up(count * size + 1, LINE);
    void *memory = aligned_alloc(LINE, bytes);
    return memory ? memset(memory, 0, bytes) : NULL;
}

static inline const step *operand(const worker *work, const step *of, int argument) {
    return &work->model->steps[of->arguments[argument]];
}

static inline float *values_of(const worker *work, const step *of) { return work->values + of->offset; }

/* Start loading up to `count` of the lines that the next tiles will read. Matrix products call this as they go, so
 * that the wait for memory is hidden behind arithmetic. */
static inline void prefetch_lines(worker *work, size_t count) {
    const char **line = work->next_line;
    const char **end = (size_t)(work->last_line - line) < count ? work->last_line : line + count;
    for (; line < end; line++) __builtin_prefetch(*line, 0, 2);
    work->next_line = end;
}
