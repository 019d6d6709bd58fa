/* One request: checking its inputs, cutting it into sub-batches and tiles, and reading ahead of the arithmetic. */
#include <stdatomic.h>

#include "model.h"
#include "pool.h"

enum { LEAST_SUB_BATCH = 8 * TILE }; /* each sub-batch starts with a wait for memory, so few are this short */

typedef struct {
    cr_model *model;
    const char **data;
    const int32_t *rows;
    float *result;
    int64_t count, sub_batch;
    int threads;
    _Atomic int64_t claimed;
} request;

static int64_t smaller(int64_t a, int64_t b) { return a < b ? a : b; }

static void free_worker(worker *work) {
    free(work->values), free(work->rings), free(work->words), free(work->lines), free(work);
}

void free_workers(cr_model *model) {
    for (worker *work; (work = model->idle); free_worker(work)) model->idle = work->next;
}

static worker *take_worker(cr_model *model) {
    pthread_mutex_lock(&model->lock);
    worker *work = model->idle;
    if (work) model->idle = work->next;
    pthread_mutex_unlock(&model->lock);
    if (work || !(work = allocate(1, sizeof *work))) return work;
    work->model = model;
    work->values = allocate(model->value_count, sizeof *work->values);
    work->rings = allocate(model->ring_count, sizeof *work->rings);
    work->words = allocate(model->word_count, sizeof *work->words);
    work->next_line = work->last_line = work->lines = allocate(model->line_count, sizeof *work->lines);
    if (work->values && work->rings && work->words && work->lines) return work;
    free_worker(work);
    return NULL;
}

static void return_worker(cr_model *model, worker *work) {
    pthread_mutex_lock(&model->lock);
    work->next = model->idle;
    model->idle = work;
    pthread_mutex_unlock(&model->lock);
}

/* The candidates of one tile of a sub-batch. There are none before its start or past its end. */
typedef struct {
    const int32_t *rows;
    int count, turn;
    int64_t first; /* its place in the sub-batch */
} tile;

static tile tile_at(const int32_t *rows, int64_t count, int64_t number) {
    if (number < 0 || number * TILE >= count) return (tile){0};
    int64_t first = number * TILE;
    return (tile){rows + first, (int)smaller(TILE, count - first), (int)(number % LOOKAHEAD), first};
}

/* A lookup's two dependent reads, each a tile ahead of the next, so that many wait for memory at once. */
static void advance_lookup(const step *lookup, worker *work, int64_t start, tile next, tile after) {
    const cr_tensor *tensors = work->model->tensors, *table = &tensors[lookup->arguments[3]];
    const uint32_t *user = lookup->arguments[0] < 0 ? NULL : (const uint32_t *)work->data[lookup->arguments[0]];
    const uint32_t *items = (const uint32_t *)work->data[lookup->arguments[1]];
    const uint32_t *slots = (const uint32_t *)work->data[lookup->arguments[2]];
    const char *embeddings = table->data;
    size_t tokens = tensors[lookup->arguments[1]].width, bytes = row_bytes(table);
    uint32_t mask = (uint32_t)(tensors[lookup->arguments[2]].bytes / 4 - 1);
    uint32_t last = (uint32_t)(table->bytes / bytes - 1);

    uint32_t *ring = work->rings + lookup->ring + next.turn * TILE * tokens;
    for (size_t at = 0; at < next.count * tokens; at++) {
        uint32_t row = slots[ring[at] & mask] + ring[at];
        row = row >> 31 ? -row : row;
        ring[at] = row = row < last ? row : last;
        __builtin_prefetch(embeddings + row * bytes);
    }
    ring = work->rings + lookup->ring + after.turn * TILE * tokens;
    for (int row = 0; row < after.count; row++) {
        const uint32_t *item = items + (user ? after.rows[row] : start + after.first + row) * tokens;
        for (size_t token = 0; token < tokens; token++) {
            uint32_t code = *ring++ = (user ? user[token] : 0) + item[token];
            __builtin_prefetch(&slots[code & mask]);
        }
    }
}

/* Move the lookups on by one tile, and start on the item rows that the tiles after `number` will read.
 *
 * A prefetch that misses the TLB stalls whatever runs beside it, but many such misses overlap. So each row's first
 * line is fetched here, in a burst, and its other lines are listed for the matrix products to fetch as they go. */
static void look_ahead(worker *work, const int32_t *rows, int64_t start, int64_t count, int64_t number) {
    const cr_model *model = work->model;
    const char **line = work->lines;
    tile next = tile_at(rows, count, number + 1), after = tile_at(rows, count, number + 2);
    for (int at = 0; at < model->tensor_count; at++) {
        const cr_tensor *tensor = &model->tensors[at];
        if (tensor->side != CR_ITEM) continue;
        tile ahead = tensor->type == CR_INT32 ? tile_at(rows, count, number + LOOKAHEAD) : next;
        size_t bytes = row_bytes(tensor);
        for (int row = 0; row < ahead.count; row++) {
            const char *item = work->data[at] + ahead.rows[row] * bytes;
            __builtin_prefetch(item, 0, 2);
            for (size_t to = LINE - (uintptr_t)item % LINE; to < bytes; to += LINE) *line++ = item + to;
        }
    }
    for (int at = 0; at < model->step_count; at++)
        if (model->steps[at].operation == CR_LOOKUP) advance_lookup(&model->steps[at], work, start, next, after);
    work->next_line = work->lines, work->last_line = line;
    work->lines_per_block = model->blocks ? (line - work->lines) / model->blocks + 1 : 0;
}

static void run_steps(worker *work, bool shared, int rows) {
    const cr_model *model = work->model;
    for (const step *each = model->steps; each < model->steps + model->step_count; each++)
        if (each->shared == shared) (each->kernel ? each->kernel->multiply : model->path->steps)(each, work, rows);
}

static void write_outputs(const worker *work, float *result, int rows) {
    const cr_model *model = work->model;
    for (int at = 0; at < model->output_count; at++) {
        const step *output = &model->steps[model->outputs[at]];
        for (int column = 0; column < output->width; column++, result++)
            for (int row = 0; row < rows; row++)
                result[row * model->output_width] = values_of(work, output)[row * output->stride + column];
    }
}

static void run_sub_batch(const request *job, worker *work, int64_t start, int64_t count) {
    for (int64_t number = -LOOKAHEAD; number * TILE < count; number++) {
        look_ahead(work, job->rows + start, start, count, number);
        tile now = tile_at(job->rows + start, count, number);
        if (now.count) {
            work->rows = now.rows, work->first = start + number * TILE, work->turn = now.turn;
            run_steps(work, false, now.count);
            write_outputs(work, job->result + work->first * job->model->output_width, now.count);
        }
        prefetch_lines(work, SIZE_MAX);
    }
}

/* What each thread does. Sub-batches shrink towards the end, so that the threads finish together. */
static void take_part(void *argument) {
    request *job = argument;
    worker *work = take_worker(job->model);
    if (!work) return;
    work->data = job->data;
    run_steps(work, true, 1);
    for (int64_t start; (start = atomic_load(&job->claimed)) < job->count;) {
        int64_t left = job->count - start, size = job->threads == 1 ? left : left / (2 * job->threads) / TILE * TILE;
        size = smaller(smaller(size < LEAST_SUB_BATCH ? LEAST_SUB_BATCH : size, job->sub_batch), left);
        if (atomic_compare_exchange_strong(&job->claimed, &start, start + size)) run_sub_batch(job, work, start, size);
    }
    return_worker(job->model, work);
}

static const char *bind_inputs(request *job, void **inputs, const int64_t *input_bytes) {
    int64_t item_rows = INT32_MAX;
    for (int at = 0; at < job->model->tensor_count; at++) {
        const cr_tensor *tensor = &job->model->tensors[at];
        job->data[at] = tensor->side == CR_CONSTANT ? tensor->data : *inputs++;
        if (tensor->side == CR_CONSTANT) continue;
        int64_t rows = *input_bytes++ / (int64_t)row_bytes(tensor);
        if ((uintptr_t)job->data[at] % (row_bytes(tensor) / tensor->width)) return "an input is not aligned";
        if (tensor->side == CR_ITEM)
            item_rows = smaller(item_rows, rows);
        else if (rows != (tensor->side == CR_USER ? 1 : job->count))
            return "an input has the wrong number of rows";
    }
    int32_t lowest = 0, highest = -1;
    for (int64_t at = 0; at < job->count; at++) {
        lowest = job->rows[at] < lowest ? job->rows[at] : lowest;
        highest = job->rows[at] > highest ? job->rows[at] : highest;
    }
    return lowest < 0 || highest >= item_rows ? "a candidate's row is outside the item tensors" : NULL;
}

const char *cr_run(cr_model *model, void **inputs, const int64_t *input_bytes, int32_t input_count,
                   const int32_t *rows, int64_t count, float *result, int64_t result_size, int32_t wanted,
                   int32_t threads, int64_t sub_batch) {
    if (input_count != model->input_count) return "the number of inputs is wrong";
    if (count < 0 || count > INT32_MAX || result_size != count * model->output_width)
        return "the result's size is wrong";
    if (wanted < 1 || threads < 1 || sub_batch < 1) return "threads and sub-batches must be at least 1";
    request job = {model, malloc(model->tensor_count * sizeof(char *)), rows, result, count, sub_batch,
                   (int)smaller(smaller(wanted, threads), 1024), 0};
    const char *problem = job.data ? bind_inputs(&job, inputs, input_bytes) : NULL;
    if (job.data && !problem && count) share_work(take_part, &job, job.threads, threads, false);
    free(job.data);
    return problem ? problem : job.claimed < count ? "there is not enough memory" : NULL;
}
