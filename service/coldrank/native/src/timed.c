/* Reading the timed features of many candidates. features/decay.py, related.py and timed.py say what the values mean. */
#include <stdlib.h>
#include <string.h>

#include "core.h"

enum { FIRST, LAST, LAST_CLICK, COUNTS }; /* the columns of a counter's row */
enum { MOST_HALF_LIVES = 8, MOST_LAYERS = 32, PIECE = 256, WORDS_A_LINE = 8 };
static const float MINUTE = 60e6f;

typedef float floats __attribute__((vector_size(16)));
typedef int32_t ints __attribute__((vector_size(16)));

static inline floats choose(ints mask, floats yes, floats no) { return (floats)((mask & (ints)yes) | (~mask & (ints)no)); }
static inline floats load(const float *from) { return (floats){from[0], from[1], from[2], from[3]}; }

/* 2 to the power of -x for x >= 0, within 3e-6 of itself. Past 100 it is as at 100. */
static inline floats halved(floats x) {
    x = choose(x < 100.f, x, (floats){0} + 100.f);
    ints whole = __builtin_convertvector(x + 0.5f, ints);
    floats rest = (__builtin_convertvector(whole, floats) - x) * 0.69314718f;
    floats power = 1.f + rest * (1.f + rest * (0.5f + rest * (1.f / 6 + rest * (1.f / 24 + rest * (1.f / 120)))));
    return power * (floats)((127 - whole) << 23);
}

/* Microseconds, or 0 if `since` is the later one. The conversion is a signed one, which takes a single instruction. */
static inline float elapsed(int64_t moment, int64_t since) {
    return moment > since ? (float)(int64_t)(((uint64_t)moment - (uint64_t)since) & INT64_MAX) : 0;
}

static inline float minutes(int64_t moment, int64_t since) { return 1 + elapsed(moment, since) * (1 / MINUTE); }
static inline float at_least(float value, float least) { return value > least ? value : least; }

/* Each key's row in the last layer that has it, or NULL. Every cache line of those rows is asked for. */
static int find_rows(const cr_layer *layers, int32_t layer_count, int64_t width, const int64_t *keys, int64_t count,
                     const int64_t **rows) {
    int32_t found[PIECE];
    memset(rows, 0, (size_t)count * sizeof *rows);
    for (const cr_layer *layer = layers; layer < layers + layer_count; layer++) {
        if (layer->key_count > layer->row_size / width) return -1;
        if (cr_find(layer->keys, layer->key_count, layer->slots, layer->slot_count, layer->bits, keys, count, found, 1))
            return -1;
        for (int64_t at = 0; at < count; at++) rows[at] = found[at] < 0 ? rows[at] : layer->rows + found[at] * width;
    }
    for (int64_t at = 0; at < count; at++) {
        if (!rows[at]) continue;
        for (int64_t column = 0; column < width; column += WORDS_A_LINE) __builtin_prefetch(rows[at] + column);
        __builtin_prefetch(rows[at] + width - 1);
    }
    return 0;
}

int32_t cr_decayed(const cr_decay *decay, const cr_layer *layers, int32_t layer_count, const int64_t *keys,
                   int64_t count, int64_t keys_each, const int64_t *moments, int64_t moment_count, int64_t newest,
                   float *values, int64_t value_count) {
    const int lives = decay->count, labelled = decay->prior > 0, width = labelled ? 3 * lives + 4 : lives + 3;
    if (lives < 1 || lives > MOST_HALF_LIVES || layer_count > MOST_LAYERS || keys_each < 1) return -1;
    if (value_count != count * width || (moment_count != 1 && moment_count != count)) return -1;
    const float memory = (float)decay->memory / MINUTE, strength = (float)decay->strength;
    const float per_click = labelled ? (float)(1 / decay->prior) : 0, per_other = (float)(1 / (1 - decay->prior));
    float rates[MOST_HALF_LIVES] = {0};
    for (int life = 0; life < lives; life++) rates[life] = (float)(1 / decay->half_lives[life]);

    const int64_t *rows[PIECE], total = count * keys_each;
    const float *unseen = NULL; /* the values of a candidate with no events, which at one moment are all alike */
    for (int64_t candidate = 0, key = 0; candidate < count; candidate++, values += width) {
        const int64_t moment = moments[moment_count == 1 ? 0 : candidate], now = moment < newest ? moment : newest;
        int64_t first = moment, last = 0, last_click = 0;
        float views[MOST_HALF_LIVES] = {0}, clicks[MOST_HALF_LIVES] = {0}, fading[MOST_HALF_LIVES];
        for (int64_t end = key + keys_each; key < end; key++) {
            int64_t left = total - key < PIECE ? total - key : PIECE;
            if (key % PIECE == 0 && find_rows(layers, layer_count, COUNTS + 2 * lives, keys + key, left, rows)) return -1;
            const int64_t *row = rows[key % PIECE];
            if (!row || row[FIRST] <= 0) continue;
            first = row[FIRST] < first ? row[FIRST] : first;
            last = row[LAST] > last ? row[LAST] : last;
            last_click = row[LAST_CLICK] > last_click ? row[LAST_CLICK] : last_click;
            for (int life = 0; life < lives; life += 4) {
                floats kept = halved(load(rates + life) * elapsed(now, row[LAST]));
                memcpy(fading + life, &kept, sizeof kept);
            }
            for (int life = 0; life < lives; life++) {
                double viewed, clicked;
                memcpy(&viewed, row + COUNTS + life, sizeof viewed);
                memcpy(&clicked, row + COUNTS + lives + life, sizeof clicked);
                views[life] += (float)viewed * fading[life];
                clicks[life] += (float)clicked * fading[life];
            }
        }
        if (!last && unseen) {
            memcpy(values, unseen, (size_t)width * sizeof *values);
            continue;
        }
        if (!last && moment_count == 1) unseen = values;
        for (int life = 0; life < lives; life++) values[life] = 1 + views[life];
        values[lives] = minutes(moment, newest);
        values[lives + 1] = minutes(moment, first);
        values[lives + 2] = last ? at_least(memory / minutes(moment, last), 1) : 1;
        if (!labelled) continue;
        values[lives + 3] = last_click ? at_least(memory / minutes(moment, last_click), 1) : 1;
        for (int life = 0; life < lives; life++) {
            float others = at_least(views[life] - clicks[life], 0) * per_other;
            values[lives + 4 + life] = 1 + clicks[life];
            values[2 * lives + 4 + life] = last ? (clicks[life] * per_click + strength) / (others + strength) : 1;
        }
    }
    return 0;
}

/* A small hash table from a request's candidates to the first place where each stands. */
typedef struct {
    int32_t value, place;
} entry;

static inline entry *entry_of(entry *table, int bits, int32_t value) {
    uint32_t slot = (uint32_t)value * 0x9E3779B9u >> (32 - bits);
    while (table[slot].value >= 0 && table[slot].value != value) slot = (slot + 1) & ((1u << bits) - 1);
    return table + slot;
}

static int bits_for(int64_t count) {
    int bits = 6;
    while ((int64_t)1 << bits < 8 * count) bits++;
    return bits;
}

int32_t cr_related(const int32_t *others, const float *similarities, int64_t size, int64_t each, const int32_t *recent,
                   const double *weights, int64_t requests, int64_t length, int64_t lives, const int64_t *bounds,
                   const int32_t *candidates, int64_t count, float *sums) {
    int64_t most = 0;
    for (const int64_t *bound = bounds; bound < bounds + requests; bound++) {
        if (bound[0] < 0 || bound[1] < bound[0] || bound[1] > count) return -1;
        most = bound[1] - bound[0] > most ? bound[1] - bound[0] : most;
    }
    for (int64_t at = 0; at < requests * length; at++)
        if (each < 1 || recent[at] >= size / each) return -1;
    entry *table = most < 1 << 27 ? malloc(sizeof *table << bits_for(most)) : NULL;
    if (!table) return -1;

    for (int64_t request = 0; request < requests; request++) {
        const int32_t *own = candidates + bounds[request], own_count = (int32_t)(bounds[request + 1] - bounds[request]);
        float *own_sums = sums + bounds[request] * (lives + 1);
        const int bits = bits_for(own_count);
        for (int64_t at = request * length; at < (request + 1) * length; at++)
            for (int64_t near = 0; recent[at] >= 0 && near < each; near += 2 * WORDS_A_LINE)
                __builtin_prefetch(others + recent[at] * each + near);
        memset(table, -1, sizeof *table << bits);
        for (int32_t place = own_count - 1; place >= 0; place--)
            if (own[place] >= 0) *entry_of(table, bits, own[place]) = (entry){own[place], place};
        for (int64_t at = request * length; at < (request + 1) * length; at++) {
            for (int64_t near = recent[at] * each; recent[at] >= 0 && near < (recent[at] + 1) * each; near++) {
                if (others[near] < 0) break;
                const entry *found = entry_of(table, bits, others[near]);
                if (found->value < 0) continue;
                float *sum = own_sums + found->place * (lives + 1);
                for (int64_t life = 0; life < lives; life++)
                    sum[life] += (float)weights[at * lives + life] * similarities[near];
                sum[lives] = at_least(sum[lives], similarities[near]);
            }
        }
        for (int32_t place = 0; place < own_count; place++) {
            int32_t first = own[place] < 0 ? place : entry_of(table, bits, own[place])->place;
            if (first != place)
                memcpy(own_sums + place * (lives + 1), own_sums + first * (lives + 1), (size_t)(lives + 1) * sizeof *sums);
        }
    }
    free(table);
    return 0;
}

int32_t cr_standardise(const float *values, int64_t count, int64_t width, const float *figures, float *target,
                       int64_t start, int64_t target_width) {
    if (start < 0 || width < 0 || start + width > target_width) return -1;
    const float *low = figures, *high = low + width, *mean = high + width, *factor = mean + width;
    for (target += start; count-- > 0; values += width, target += target_width) {
        int64_t at = 0;
        for (; at + 4 <= width; at += 4) {
            floats value = load(values + at), least = load(low + at), most = load(high + at);
            value = choose(value > least, value, least);
            value = (choose(value < most, value, most) - load(mean + at)) * load(factor + at);
            memcpy(target + at, &value, sizeof value);
        }
        for (; at < width; at++) {
            float value = at_least(values[at], low[at]);
            target[at] = ((value < high[at] ? value : high[at]) - mean[at]) * factor[at];
        }
    }
    return 0;
}
