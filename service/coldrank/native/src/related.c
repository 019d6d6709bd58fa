/* Reading related items. features/related.py says what the values mean. */
#include <stdlib.h>

#include "timed.h"

enum { MOST_LENGTH = 1024, MOST_CANDIDATES = 1 << 27 };

/* A hash table from the keys of one request's candidates to the first place where each stands. */
typedef struct {
    const int64_t *keys;
    int32_t *places; /* -1 where it is empty */
    int bits;
} candidates;

INLINE int32_t *place_of(candidates table, int64_t key) {
    uint64_t slot = (uint64_t)key * 0x9E3779B97F4A7C15 >> (64 - table.bits);
    while (table.places[slot] >= 0 && table.keys[table.places[slot]] != key)
        slot = (slot + 1) & ((1u << table.bits) - 1);
    return table.places + slot;
}

/* Per value of a user: how much it counts under each half-life. There is one lane for each of those. */
static void weigh(const cr_recents *recents, const int64_t *stamps, int count, int64_t now, floats *weights) {
    floats total = splat(1);
    for (int at = 0; at < count; at++) total += weights[at] = halved(load(recents->rates) * elapsed(now, stamps[at]));
    floats factor;
    for (int lane = 0; lane < LANES; lane++) factor[lane] = recents->scale / __builtin_sqrtf(total[lane]);
    for (int at = 0; at < count; at++) weights[at] *= factor;
}

/* One request: `row` is its user's, and `sums` has a row of zeros for each of its `count` candidates. */
static int add_up(const cr_recents *recents, const cr_neighbours *neighbours, const int64_t *row, int64_t now,
                  candidates table, int32_t count, float *sums) {
    const int64_t each = neighbours->each, *stamps = row + recents->length, lives = recents->count;
    const cr_index *index = neighbours->index;
    int32_t own[MOST_LENGTH], own_count = 0, distinct = 0;
    floats weights[MOST_LENGTH];
    while (own_count < recents->length && stamps[own_count] > 0) own_count++;
    if (cr_find(index, row, own_count, own, 1)) return -1;
    for (int at = 0; at < own_count; at++)
        if (own[at] >= 0) prefetch_bytes(neighbours->others + own[at] * each, each * (int64_t)sizeof(int32_t));
    weigh(recents, stamps, own_count, now, weights);

    memset(table.places, -1, sizeof *table.places << table.bits);
    for (int32_t place = count - 1; place >= 0; place--) {
        int32_t *first = place_of(table, table.keys[place]);
        distinct += *first < 0;
        *first = place;
    }
    for (int at = 0; at < own_count; at++) {
        if (own[at] < 0) continue;
        const int32_t *others = neighbours->others + own[at] * each;
        int64_t known = 0;
        for (; known < each && others[known] >= 0; known++) {
            if (others[known] >= index->key_count) return -1;
            __builtin_prefetch(index->keys + others[known]);
        }
        for (int64_t near = 0; near < known; near++) {
            const int32_t place = *place_of(table, index->keys[others[near]]);
            if (place < 0) continue;
            float *sum = sums + place * (lives + 1), similarity = neighbours->similarities[own[at] * each + near];
            for (int life = 0; life < lives; life++) sum[life] += weights[at][life] * similarity;
            sum[lives] = at_least(sum[lives], recents->scale * similarity);
        }
    }
    for (int32_t place = 0; distinct < count && place < count; place++) {
        const float *first = sums + *place_of(table, table.keys[place]) * (lives + 1);
        memmove(sums + place * (lives + 1), first, (size_t)(lives + 1) * sizeof *sums);
    }
    return 0;
}

static int bits_for(int64_t count) {
    int bits = 6;
    while ((int64_t)1 << bits < 8 * count) bits++;
    return bits;
}

int32_t cr_related(const cr_recents *recents, const cr_rows *table, const cr_neighbours *neighbours,
                   const int64_t *users, int64_t user_count, const int64_t *moments, int64_t moment_count,
                   int64_t newest, const int64_t *keys, int64_t count, float *sums, int64_t sum_count) {
    const int64_t width = (int64_t)recents->count + 1, user_step = user_count != 1, moment_step = moment_count != 1;
    if (recents->count < 1 || recents->count > LANES || recents->length < 1 || recents->length > MOST_LENGTH) return -1;
    if (neighbours->each < 1 || neighbours->index->key_count > neighbours->size / neighbours->each) return -1;
    if ((user_step && user_count != count) || (moment_step && moment_count != count)) return -1;
    if (count > MOST_CANDIDATES || sum_count != count * width) return -1;
    int32_t *places = malloc(sizeof *places << bits_for(count)), problem = places ? 0 : -1;
    memset(sums, 0, (size_t)sum_count * sizeof *sums);

    /* Neighbouring rows with the same user and the same moment are one request, and share the work. */
    for (int64_t start = 0, end; start < count && !problem; start = end) {
        const int64_t user = users[start * user_step], moment = moments[start * moment_step], *row;
        end = user_step || moment_step ? start : count;
        while (end < count && users[end * user_step] == user && moments[end * moment_step] == moment) end++;
        problem = find_rows(table, 2 * recents->length, &user, 1, &row);
        if (problem || !row) continue;
        const candidates own = {keys + start, places, bits_for(end - start)};
        const int64_t now = moment < newest ? moment : newest;
        problem = add_up(recents, neighbours, row, now, own, (int32_t)(end - start), sums + start * width);
    }
    free(places);
    return problem;
}
