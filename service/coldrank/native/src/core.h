/* The scoring core's interface.
 *
 * cffi reads this file too, without the lines that start with `#`, so it holds plain declarations only.
 * No function trusts its caller: each checks every index against the sizes that it is given.
 */
#pragma once
#include <stdint.h>
#pragma GCC visibility push(default)

/* ---- Running a plan ---- */

/* What a tensor has one row for: nothing in particular, the user, each item of a table, or each candidate. */
enum cr_side { CR_CONSTANT, CR_USER, CR_ITEM, CR_PAIR };
enum cr_type { CR_FLOAT32, CR_FLOAT16, CR_INT32 };

/* A row-major matrix. Only a constant has `data` here, which must outlive the model. The others come with each run. */
typedef struct {
    int32_t side, type, width;
    const void *data;
    int64_t bytes;
} cr_tensor;

/* A step computes `width` float32 columns per candidate. Beside each operation are its arguments, where a capital
 * letter is the number of a tensor and a, b, ... are the numbers of earlier steps. bundle/plan.py has the meanings. */
enum cr_operation {
    CR_READ,    /* T */
    CR_LOOKUP,  /* USER_CODES, ITEM_CODES, SLOTS, TABLE; or -1, PAIR_CODES, SLOTS, TABLE */
    CR_OVERLAP, /* USER_KEYS, start, count, ITEM_KEYS, start, count */
    CR_PRESENT, /* USER_KEYS, start, count */
    CR_COLUMNS, /* any number of: a, first column in a, first column in the result, count */
    CR_DENSE,   /* a, WEIGHTS, 1 for a ReLU or else 0, then any number of steps to add before the ReLU */
    CR_DOT,     /* a, b */
    CR_ADD, CR_SUB, CR_MUL, CR_DIV, CR_MIN, CR_MAX, /* a, b */
    CR_ABS, CR_LOG, CR_RELU, CR_SIGMOID             /* a */
};

typedef struct {
    int32_t operation, width, count;
    const int32_t *arguments;
} cr_step;

typedef struct cr_model cr_model;

/* The name of a path that this CPU can run, fastest first, or NULL past the last one. */
const char *cr_path(int32_t number);

/* Check a plan and pack its weights for a path. Returns NULL, or what is wrong. */
const char *cr_load(const char *path, const cr_tensor *tensors, int32_t tensor_count, const cr_step *steps,
                    int32_t step_count, const int32_t *outputs, int32_t output_count, cr_model **model);
void cr_free(cr_model *model);

/* How many layers are large enough to run in the path's own precision. The others run in fp32. */
int32_t cr_large_layers(const cr_model *model);

/* Score `count` candidates, whose item tensors lie at `rows`. Returns NULL, or what is wrong.
 *
 * `inputs` and `input_bytes` describe the tensors that are not constant, in their order. `result` gets one row per
 * candidate, with the outputs' columns side by side. The work is shared among up to `wanted` threads, as long as the
 * process then has no more than `threads` at work. A thread takes at most `sub_batch` candidates at a time. */
const char *cr_run(cr_model *model, void **inputs, const int64_t *input_bytes, int32_t input_count,
                   const int32_t *rows, int64_t count, float *result, int64_t result_size, int32_t wanted,
                   int32_t threads, int64_t sub_batch);

/* ---- The request around it ---- */

/* Find a request's list of item ids, and write each id's key and where its text starts and ends in the body.
 * `list` gets the start and the end of the whole list. Returns the number of ids, or -1 if the list is anything but
 * up to `capacity` plain ids. The rest of the body is not checked. */
int64_t cr_scan_ids(const char *body, int64_t size, int64_t *keys, int32_t *spans, int64_t capacity, int32_t *list);

/* Where `items` is an object of columns, find those that hold only numbers, nulls and ASCII text with no escapes.
 * Each gets five numbers in `columns`: the start and the end of its name, those of its list, and its count of values.
 * Returns how many there are, or -1 if `items` is anything else, or has an empty column or over `capacity`. */
int64_t cr_scan_columns(const char *body, int64_t size, int32_t *columns, int64_t capacity);

/* Read such a column, whose `[` is at `start`, as keys or as numbers. A null is missing.
 * Returns 0, or -1 if a value needs a closer look. */
int32_t cr_read_keys(const char *body, int64_t size, int64_t start, int64_t *keys, int32_t *spans, int64_t count);
int32_t cr_read_numbers(const char *body, int64_t size, int64_t start, double *numbers, int64_t count);

/* Write `count` spans of the body as a JSON list. Returns its length, or -1 if a span or the capacity is wrong. */
int64_t cr_join_ids(const char *body, int64_t size, const int32_t *spans, int64_t count, char *text, int64_t capacity);

/* The hash table of features/index.py. */
typedef struct {
    const int64_t *keys;
    int64_t key_count;
    const int32_t *slots;
    int64_t slot_count;
    int32_t bits;
} cr_index;

/* Each wanted key's position, or -1. Returns 0, or -1 if the table is damaged. */
int32_t cr_find(const cr_index *index, const int64_t *wanted, int64_t count, int32_t *found, int32_t threads);

/* features/hashing.py's `tuples` of two columns, as [rows, left_width * right_width]. A column has that many rows, or
 * one for all. Returns 0, or -1 if it has neither. */
int32_t cr_pair_keys(const int64_t *left, int64_t left_rows, int64_t left_width, const int64_t *right,
                     int64_t right_rows, int64_t right_width, int64_t *keys, int64_t rows);

/* features/candidates.py's three values of each number, into the columns from `start` on of `target`
 * [count, target_width]. There are at least three `edges`, which rise. Returns 0, or -1 if a size is wrong. */
int32_t cr_ranks(const double *numbers, int64_t count, const double *edges, int64_t edge_count, float *target,
                 int64_t start, int64_t target_width);

/* The positions of the `best` largest values, largest first, and equal ones in their order. Returns 0, or -1. */
int32_t cr_top_k(const double *values, int64_t count, int64_t *positions, int64_t best);

/* For each of `count` rows of `table` [table_rows, length]: its dot products with the two `others` [2, length] and with
 * itself, into `sums` [count, 3]. A row that starts with NaN gives zeros, and a negative one leaves its sums as they
 * are. Returns 0, or -1 if a row or a size is wrong. */
int32_t cr_products(const float *table, int64_t table_rows, int64_t length, const int32_t *rows, int64_t count,
                    const float *others, int64_t other_size, float *sums, int64_t sum_size);

/* ---- Timed features ----
 *
 * Each function returns 0, or -1 if a table or a size is wrong. Where it takes moments, times or users, there is one
 * for all the candidates or one for each. Nothing fades past `newest`. */

/* A row of `width` numbers for each key of an index, and `size` numbers in all. */
typedef struct {
    const cr_index *index;
    const int64_t *rows;
    int64_t size, width;
} cr_layer;

/* A feature's rows. A later layer's row replaces an earlier one's. */
typedef struct {
    int32_t count;
    cr_layer layers[];
} cr_rows;

/* features/decay.py's settings. A rate is 1 over a half-life in microseconds. */
typedef struct {
    int32_t count, labelled;
    float rates[8], memory, per_click, per_other, strength;
} cr_decay;

/* A counter's values, before their logarithm, for `count` candidates with `keys_each` keys. */
int32_t cr_decayed(const cr_decay *decay, const cr_rows *table, const int64_t *keys, int64_t count, int64_t keys_each,
                   const int64_t *moments, int64_t moment_count, int64_t newest, float *values, int64_t value_count);

/* features/related.py's settings. */
typedef struct {
    int32_t count, length;
    float rates[4], scale;
} cr_recents;

/* `others` and `similarities` have `size` numbers, `each` for a key of the index. */
typedef struct {
    const cr_index *index;
    const int32_t *others;
    const float *similarities;
    int64_t size, each;
} cr_neighbours;

/* The values of related items, before log(1 + x), for `count` candidates. `table` has the users' rows. */
int32_t cr_related(const cr_recents *recents, const cr_rows *table, const cr_neighbours *neighbours,
                   const int64_t *users, int64_t user_count, const int64_t *moments, int64_t moment_count,
                   int64_t newest, const int64_t *keys, int64_t count, float *sums, int64_t sum_count);

/* features/timed.py's `Age`, as [count, 2]. Both `seconds` and `times`, in microseconds, count from 1970. */
int32_t cr_ages(const double *seconds, int64_t second_count, const int64_t *times, int64_t time_count, float *values,
                int64_t count);

/* Clip, centre and scale `values` [count, width] into the columns from `start` on of `target` [count, target_width].
 * `figures` is [4, width]: the lowest values, the highest, the means and the factors. */
int32_t cr_standardise(const float *values, int64_t count, int64_t width, const float *figures, float *target,
                       int64_t start, int64_t target_width);

#pragma GCC visibility pop
