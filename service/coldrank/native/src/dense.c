/* A layer's matrix product, with its addends and its ReLU.
 *
 * This file is compiled once per path, with ISA_<name>, PRECISION_<name> and KERNEL, the name that it exports.
 *
 * Integer precisions scale each candidate's row by its own largest value, so they need no calibration and a score
 * never depends on the other candidates.
 */
#include <math.h>

#include "model.h"
#include "precision.h"

/* A chunk of inputs is GROUP vectors, packed lane by lane into one vector of words, which takes no shuffle. */
enum { BITS = 32 / GROUP, CHUNK = GROUP * LANES, PANEL = BLOCK_VECTORS * LANES };
#define MASK (UINT32_MAX >> (32 - BITS))
_Static_assert(TILE % BLOCK_ROWS == 0, "a tile is a whole number of blocks");

#if INTEGERS
/* The step between a column's integer weights: as fine as their type allows, and as keeps any sum within 32 bits. */
static double weight_step(const layer *packed, const float *column, int outputs) {
    double largest = 1e-30, total = 0;
    for (int input = 0; input < packed->inputs; input++) {
        double weight = fabs(column[(size_t)input * outputs]);
        largest = weight > largest ? weight : largest;
        total += weight;
#ifdef PAIRS_SATURATE
        if (input / LANES % 2) /* it shares 16 bits with the input one vector earlier */
            weight = fabs(column[(size_t)input * outputs] + column[(size_t)(input - LANES) * outputs]);
        largest = weight > largest ? weight : largest;
#endif
    }
    double room = (double)INT32_MAX / largest_input(packed->nonnegative) - packed->inputs;
    double most = GROUP == 4 ? INT8_MAX : INT16_MAX - largest_input(true); /* an input may be added to a weight */
    return largest / most > total / room ? largest / most : total / room;
}
#endif

static bool pack(layer *packed, const float *weights, int outputs) {
    packed->depth = GROUP == 1 ? packed->inputs : (int)round_up(packed->inputs, CHUNK) / GROUP;
    packed->panels = (outputs + PANEL - 1) / PANEL;
    size_t columns = (size_t)packed->panels * PANEL;
    uint32_t *all = packed->weights = allocate(columns * packed->depth, sizeof *all);
    packed->scales = allocate(columns, sizeof(float));
    packed->starts = allocate(columns, sizeof(int32_t));
    if (!all || !packed->scales || !packed->starts) return false;

    for (int output = 0; output < outputs; output++) {
        uint32_t *column = all + (size_t)(output / PANEL) * packed->depth * PANEL + output % PANEL;
#if INTEGERS
        double unit = weight_step(packed, weights + output, outputs);
        packed->scales[output] = (float)(unit / largest_input(packed->nonnegative));
#endif
        for (int input = 0; input < packed->inputs; input++) {
            float weight = weights[(size_t)input * outputs + output];
            uint32_t bits;
#if INTEGERS
            int32_t whole = (int32_t)(weight / unit + (weight < 0 ? -0.5 : 0.5));
            packed->starts[output] -= whole * input_offset(packed->nonnegative);
            bits = (uint32_t)whole & MASK;
#else
            memcpy(&bits, &weight, sizeof bits);
            if (GROUP == 2) bits = (bits + 0x8000) >> 16;
#endif
            size_t word = (size_t)input / CHUNK * LANES + input % LANES;
            column[word * PANEL] |= bits << (input % CHUNK / LANES * BITS);
        }
#ifdef WINOGRAD
        int64_t products = 0;
        for (size_t word = 0; word < (size_t)packed->depth; word += 2)
            for (int shift = 0; shift < 32; shift += 16)
                products += (int16_t)(column[word * PANEL] >> shift) * (int16_t)(column[(word + 1) * PANEL] >> shift);
        packed->starts[output] = (int32_t)-products;
#endif
    }
    return true;
}

/* What the integer precisions know of each row of a tile's input. */
typedef struct {
    float tops[TILE];        /* the largest magnitude */
    uint32_t products[TILE]; /* Winograd's term */
} row_facts;

#if GROUP > 1
INLINE words pack_chunk(const float *row, int column, int width, bool whole, float factor, float rounder) {
    words packed = {0};
    UNROLLED for (int part = 0; part < GROUP; part++) {
        int at = column + part * LANES;
        floats x = whole ? load(row + at) : load_within(row, at, width);
        words bits = INTEGERS ? (words)(x * factor + rounder) : ((words)x + 0x8000) >> 16;
        packed |= (bits & MASK) << (part * BITS);
    }
    return packed;
}

/* Write the rows as words, and each row's largest magnitude to `tops`. */
static void pack_inputs(const layer *packed, const float *input, size_t stride, int rows, uint32_t *to, float *tops) {
    int width = packed->inputs;
    float factors[TILE] = {0}, rounder = 0;
#if INTEGERS
    for (int row = 0; row < rows; row++) {
        /* Magnitudes are compared as integers, where a NaN is the largest, and so reaches the result. */
        const float *from = input + row * stride;
        ints top = (ints)splat(1e-30f);
        int column = 0;
        for (; column + 4 * LANES <= width; column += 4 * LANES) {
            ints four[4];
            UNROLLED for (int part = 0; part < 4; part++)
                four[part] = (ints)magnitude(load(from + column + part * LANES));
            top = larger(top, larger(larger(four[0], four[1]), larger(four[2], four[3])));
        }
        for (; column < width; column += LANES) top = larger(top, (ints)magnitude(load_within(from, column, width)));
        int32_t bits = largest_lane(top);
        memcpy(&tops[row], &bits, sizeof bits);
    }
    for (int row = 0; row < TILE; row++) factors[row] = (float)largest_input(packed->nonnegative) / tops[row];
    rounder = ROUNDER + (float)input_offset(packed->nonnegative);
#else
    (void)tops;
#endif
    for (int row = 0; row < rows; row++, input += stride) {
        int column = 0;
        for (; column + CHUNK <= width; column += CHUNK, to += LANES)
            store(to, (floats)pack_chunk(input, column, width, true, factors[row], rounder));
        if (column < width) {
            store(to, (floats)pack_chunk(input, column, width, false, factors[row], rounder));
            to += LANES;
        }
    }
}
#endif

#define EACH_IN_BLOCK \
    UNROLLED for (int row = 0; row < BLOCK_ROWS; row++) UNROLLED for (int part = 0; part < BLOCK_VECTORS; part++)

/* The word at an address, in every lane. */
INLINE words broadcast(const char *from) {
    uint32_t word;
    memcpy(&word, from, sizeof word);
    return word + (words){0};
}

/* BLOCK_ROWS rows by one panel of columns, in registers from the first product to the ReLU. */
INLINE void block(const step *dense, const worker *work, const char *input, size_t stride, const row_facts *facts,
                  size_t first_row, size_t column) {
    const layer *packed = &dense->layer;
    const uint32_t *weights = (const uint32_t *)packed->weights + column * packed->depth;
    sums sum[BLOCK_ROWS][BLOCK_VECTORS];
    input += first_row * stride;
    const char *end = input + 4 * (size_t)packed->depth;
#ifdef WINOGRAD
    EACH_IN_BLOCK sum[row][part] =
        (sums)((words)load(packed->starts + column + part * LANES) - facts->products[first_row + row]);
    for (; input < end; input += 8, weights += 2 * PANEL) {
        words w0[BLOCK_VECTORS], w1[BLOCK_VECTORS];
        UNROLLED for (int part = 0; part < BLOCK_VECTORS; part++) {
            w0[part] = (words)load(weights + part * LANES);
            w1[part] = (words)load(weights + PANEL + part * LANES);
            __asm__("" : "+x"(w0[part]), "+x"(w1[part])); /* or the compiler loads them again for each row */
        }
        EACH_IN_BLOCK {
            words x0 = broadcast(input + row * stride), x1 = broadcast(input + row * stride + 4);
            sum[row][part] = multiply_add(sum[row][part], add_halves(x0, w1[part]), add_halves(x1, w0[part]));
        }
    }
#else
    EACH_IN_BLOCK sum[row][part] = GROUP == 4 ? (sums)load(packed->starts + column + part * LANES) : (sums){0};
    for (; input < end; input += 4, weights += PANEL) {
        EACH_IN_BLOCK sum[row][part] =
            multiply_add(sum[row][part], broadcast(input + row * stride), (words)load(weights + part * LANES));
    }
#endif

    floats result[BLOCK_ROWS][BLOCK_VECTORS];
#if INTEGERS
    EACH_IN_BLOCK result[row][part] = __builtin_convertvector(sum[row][part], floats) *
                                      (load(packed->scales + column + part * LANES) * facts->tops[first_row + row]);
#else
    (void)facts;
    EACH_IN_BLOCK result[row][part] = sum[row][part];
#endif
    for (int argument = 3; argument < dense->count; argument++) {
        const step *addend = operand(work, dense, argument);
        const float *from = values_of(work, addend) + first_row * addend->stride + column;
        EACH_IN_BLOCK result[row][part] += load(from + row * addend->stride + part * LANES);
    }
    floats lowest = splat(dense->arguments[2] ? 0 : -INFINITY);
    size_t out_stride = dense->stride;
    float *to = values_of(work, dense) + first_row * out_stride + column;
    EACH_IN_BLOCK store(to + row * out_stride + part * LANES, maximum(lowest, result[row][part]));
}

/* The last block may run past `rows`, over whatever an earlier tile left there. Nothing reads those results. */
static void multiply(const step *dense, worker *work, int rows) {
    const step *source = operand(work, dense, 0);
    const void *input = values_of(work, source);
    size_t stride = source->stride;
    row_facts facts = {0};
#if GROUP > 1
    pack_inputs(&dense->layer, input, stride, rows, work->words, facts.tops);
    input = work->words;
    stride = dense->layer.depth;
#endif
#ifdef WINOGRAD
    for (int row = 0; row < rows; row++)
        facts.products[row] = products_of_neighbours(work->words + row * stride, stride);
#endif
    for (int panel = 0; panel < dense->layer.panels; panel++) {
        for (int row = 0; row < rows; row += BLOCK_ROWS) {
            prefetch_lines(work, work->lines_per_block);
            block(dense, work, input, 4 * stride, &facts, row, (size_t)panel * PANEL);
        }
    }
}

const dense_kernel KERNEL = {pack, multiply, BLOCK_ROWS};
