/* Every step but the matrix product, on one tile.
 *
 * This file is compiled once per instruction set, with ISA_<name> and KERNEL, the name that it exports.
 * A buffer's rows are padded. The padding may hold anything, so whatever sums over a row leaves it out.
 */
#include "model.h"
#include "simd.h"

/* Tensors have no padding, so this reads exactly `count` values. */
INLINE void widen(float *to, const char *from, int type, int count) {
    int at = 0;
    if (type == CR_FLOAT16) {
        for (; at + 4 * LANES <= count; at += 4 * LANES)
            UNROLLED for (int lane = 0; lane < 4 * LANES; lane += LANES)
                store(to + at + lane, load_halves(from + 2 * (at + lane)));
        for (; at + LANES <= count; at += LANES) store(to + at, load_halves(from + 2 * at));
        for (; at < count; at++) to[at] = half_to_float(((const uint16_t *)from)[at]);
    } else {
        for (; at + LANES <= count; at += LANES) store(to + at, load(from + 4 * at));
        for (; at < count; at++) to[at] = ((const float *)from)[at];
    }
}

static void read_tensor(const step *self, worker *work, int rows) {
    const cr_tensor tensor = work->model->tensors[self->arguments[0]];
    const char *data = work->data[self->arguments[0]];
    float *to = values_of(work, self);
    for (int row = 0; row < rows; row++, to += self->stride) {
        int64_t at = tensor.side == CR_ITEM ? work->rows[row] : tensor.side == CR_PAIR ? work->first + row : 0;
        widen(to, data + at * row_bytes(&tensor), tensor.type, tensor.width);
    }
}

INLINE void gather_embeddings(const step *self, worker *work, int rows, int type, int size) {
    const char *table = work->data[self->arguments[3]];
    int tokens = self->width / size;
    const uint32_t *found = work->rings + self->ring + (size_t)work->turn * TILE * tokens;
    size_t bytes = (size_t)size * (type == CR_FLOAT16 ? 2 : 4);
    for (int row = 0; row < rows; row++) {
        float *to = values_of(work, self) + row * self->stride;
        for (int token = 0; token < tokens; token++, to += size) widen(to, table + *found++ * bytes, type, size);
    }
}

/* run.c has already found the rows of the table. */
static void lookup(const step *self, worker *work, int rows) {
    const cr_tensor *table = &work->model->tensors[self->arguments[3]];
    if (table->type == CR_FLOAT16 && table->width == 16)
        gather_embeddings(self, work, rows, CR_FLOAT16, 16); /* the default size, compiled without its loops */
    else
        gather_embeddings(self, work, rows, table->type, table->width);
}

static void overlap(const step *self, worker *work, int rows) {
    const int32_t *argument = self->arguments;
    const int32_t *user = (const int32_t *)work->data[argument[0]] + argument[1];
    const int32_t *items = (const int32_t *)work->data[argument[3]] + argument[4];
    int user_count = argument[2], item_count = argument[5];
    size_t item_width = work->model->tensors[argument[3]].width;
    /* A lane holds one candidate, so lists of any length fill the vectors. */
    for (int first = 0; first < rows; first += LANES) {
        ints equal = {0};
        for (int key = 0; key < item_count; key++) {
            int32_t keys[LANES] = {0};
            for (int lane = 0; lane < LANES && first + lane < rows; lane++)
                keys[lane] = items[work->rows[first + lane] * item_width + key];
            for (int other = 0; other < user_count; other++) equal -= (ints)load(keys) == user[other];
        }
        store(values_of(work, self) + first, __builtin_convertvector(equal, floats));
    }
}

static void present(const step *self, worker *work) {
    const int32_t *keys = (const int32_t *)work->data[self->arguments[0]] + self->arguments[1];
    int count = 0;
    for (int at = 0; at < self->arguments[2]; at++) count += keys[at] >= 0;
    *values_of(work, self) = (float)count;
}

static void columns(const step *self, worker *work, int rows) {
    float *result = values_of(work, self);
    memset(result, 0, sizeof(float) * (self->shared ? (size_t)self->width : rows * self->stride));
    for (int move = 0; move < self->count; move += 4) {
        const step *source = operand(work, self, move);
        const float *from = values_of(work, source) + self->arguments[move + 1];
        float *to = result + self->arguments[move + 2];
        int count = self->arguments[move + 3];
        for (int row = 0; row < rows; row++, from += source->stride, to += self->stride) {
            int at = 0;
            for (; at + LANES <= count; at += LANES) store(to + at, load(to + at) + load(from + at));
            for (; at < count; at++) to[at] += from[at];
        }
    }
}

/* Four rows at a time, so that their sums do not wait for each other. It may run past `rows`, as a block does. */
static void dot(const step *self, worker *work, int rows) {
    const step *left = operand(work, self, 0), *right = operand(work, self, 1);
    size_t a_stride = left->stride, b_stride = right->stride;
    int width = left->width;
    for (int first = 0; first < rows; first += 4) {
        const float *a = values_of(work, left) + first * a_stride, *b = values_of(work, right) + first * b_stride;
        floats sum[4] = {{0}};
        int at = 0;
        for (; at + LANES <= width; at += LANES)
            UNROLLED for (int row = 0; row < 4; row++)
                sum[row] += load(a + row * a_stride + at) * load(b + row * b_stride + at);
        if (at < width)
            UNROLLED for (int row = 0; row < 4; row++)
                sum[row] += load_within(a + row * a_stride, at, width) * load_within(b + row * b_stride, at, width);
        UNROLLED for (int row = 0; row < 4; row++) values_of(work, self)[first + row] = sum_of_lanes(sum[row]);
    }
}

INLINE floats apply(int operation, floats a, floats b) {
    switch (operation) {
    case CR_ADD: return a + b;
    case CR_SUB: return a - b;
    case CR_MUL: return a * b;
    case CR_DIV: return a / b;
    case CR_MIN: return choose(a != a, a, minimum(a, b));
    case CR_MAX: return choose(a != a, a, maximum(a, b));
    case CR_ABS: return magnitude(a);
    case CR_LOG: return logarithm(a);
    case CR_RELU: return maximum(splat(0), a);
    default: return sigmoid(a);
    }
}

INLINE void elementwise(int operation, const step *self, worker *work, int rows) {
    const step *left = operand(work, self, 0), *right = operand(work, self, self->count - 1);
    const float *a = values_of(work, left), *b = values_of(work, right);
    float *to = values_of(work, self);
    /* A single column lies packed, so it is treated as one row. A shared number fills a vector, which is reread. */
    int width = self->width == 1 ? rows : self->width;
    int a_moves = !(left->shared && left->width == 1), b_moves = !(right->shared && right->width == 1);
    for (int row = 0; row < (self->width == 1 ? 1 : rows); row++) {
        for (int at = 0; at < width; at += LANES)
            store(to + at, apply(operation, load(a + at * a_moves), load(b + at * b_moves)));
        a += left->stride, b += right->stride, to += self->stride;
    }
}

step_kernel KERNEL;
void KERNEL(const step *self, worker *work, int rows) {
    switch (self->operation) {
    case CR_READ: read_tensor(self, work, rows); break;
    case CR_LOOKUP: lookup(self, work, rows); break;
    case CR_OVERLAP: overlap(self, work, rows); break;
    case CR_PRESENT: present(self, work); break;
    case CR_COLUMNS: columns(self, work, rows); break;
    case CR_DOT: dot(self, work, rows); break;
    case CR_ADD: elementwise(CR_ADD, self, work, rows); break;
    case CR_SUB: elementwise(CR_SUB, self, work, rows); break;
    case CR_MUL: elementwise(CR_MUL, self, work, rows); break;
    case CR_DIV: elementwise(CR_DIV, self, work, rows); break;
    case CR_MIN: elementwise(CR_MIN, self, work, rows); break;
    case CR_MAX: elementwise(CR_MAX, self, work, rows); break;
    case CR_ABS: elementwise(CR_ABS, self, work, rows); break;
    case CR_LOG: elementwise(CR_LOG, self, work, rows); break;
    case CR_RELU: elementwise(CR_RELU, self, work, rows); break;
    case CR_SIGMOID: elementwise(CR_SIGMOID, self, work, rows); break;
    }
    if (self->shared && self->width == 1) store(values_of(work, self), splat(*values_of(work, self)));
}
