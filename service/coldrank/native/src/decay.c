/* Reading counters that fade. features/decay.py says what the values mean. */
#include "timed.h"

enum { FIRST, LAST, LAST_CLICK, COUNTS }; /* the columns of a counter's row */
static const float MINUTE = 60e6f;

/* The events of one candidate's keys. `last` is 0 if there are none. */
typedef struct {
    int64_t first, last, last_click;
    float views[MOST_HALF_LIVES], clicks[MOST_HALF_LIVES];
} events;

INLINE float minutes(int64_t moment, int64_t since) { return 1 + elapsed(moment, since) * (1 / MINUTE); }

INLINE float count_at(const int64_t *bits) {
    double count;
    memcpy(&count, bits, sizeof count);
    return (float)count;
}

INLINE void add_row(events *sum, const int64_t *row, const float *rates, int lives, int64_t now) {
    float fading[MOST_HALF_LIVES];
    sum->first = row[FIRST] < sum->first ? row[FIRST] : sum->first;
    sum->last = row[LAST] > sum->last ? row[LAST] : sum->last;
    sum->last_click = row[LAST_CLICK] > sum->last_click ? row[LAST_CLICK] : sum->last_click;
    for (int life = 0; life < lives; life += LANES)
        store(fading + life, halved(load(rates + life) * elapsed(now, row[LAST])));
    for (int life = 0; life < lives; life++) {
        sum->views[life] += count_at(row + COUNTS + life) * fading[life];
        sum->clicks[life] += count_at(row + COUNTS + lives + life) * fading[life];
    }
}

INLINE void write_values(const cr_decay *decay, int lives, const events *sum, int64_t moment, int64_t newest,
                         float *values) {
    const float memory = decay->memory * (1 / MINUTE);
    for (int life = 0; life < lives; life++) values[life] = 1 + sum->views[life];
    values[lives] = minutes(moment, newest);
    values[lives + 1] = minutes(moment, sum->first);
    values[lives + 2] = at_least(memory / minutes(moment, sum->last), 1); /* a stamp of 0 is long ago */
    if (!decay->labelled) return;
    values[lives + 3] = at_least(memory / minutes(moment, sum->last_click), 1);
    for (int life = 0; life < lives; life++) {
        const float clicks = sum->clicks[life], others = at_least(sum->views[life] - clicks, 0);
        values[lives + 4 + life] = 1 + clicks;
        values[2 * lives + 4 + life] =
            (clicks * decay->per_click + decay->strength) / (others * decay->per_other + decay->strength);
    }
}

int32_t cr_decayed(const cr_decay *decay, const cr_rows *table, const int64_t *keys, int64_t count, int64_t keys_each,
                   const int64_t *moments, int64_t moment_count, int64_t newest, float *values, int64_t value_count) {
    const int lives = decay->count, width = decay->labelled ? 3 * lives + 4 : lives + 3;
    if (lives < 1 || lives > MOST_HALF_LIVES || keys_each < 1) return -1;
    if (value_count != count * width || (moment_count != 1 && moment_count != count)) return -1;

    const int64_t *rows[PIECE], total = count * keys_each;
    const float *unseen = NULL; /* the values of a candidate with no events, which at one moment are all alike */
    for (int64_t candidate = 0, key = 0; candidate < count; candidate++, values += width) {
        const int64_t moment = moments[moment_count == 1 ? 0 : candidate], now = moment < newest ? moment : newest;
        events sum = {.first = moment};
        for (int64_t end = key + keys_each; key < end; key++) {
            const int64_t left = total - key < PIECE ? total - key : PIECE;
            if (key % PIECE == 0 && find_rows(table, COUNTS + 2 * lives, keys + key, left, rows)) return -1;
            const int64_t *row = rows[key % PIECE];
            if (row && row[FIRST] > 0) add_row(&sum, row, decay->rates, lives, now);
        }
        if (!sum.last && unseen) {
            memcpy(values, unseen, (size_t)width * sizeof *values);
            continue;
        }
        if (!sum.last && moment_count == 1) unseen = values;
        write_values(decay, lives, &sum, moment, newest, values);
    }
    return 0;
}
