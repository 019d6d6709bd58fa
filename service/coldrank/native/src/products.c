/* The dot products behind a similarity, read straight from a table of vectors. features/located.py calls it. */
#include "timed.h"

enum { CHAINS = 4 }; /* sums that are kept apart, so that an addition need not wait for the one before it */

int32_t cr_products(const float *table, int64_t table_rows, int64_t length, const int32_t *rows, int64_t count,
                    const float *others, int64_t other_size, float *sums, int64_t sum_size) {
    if (length < 1 || other_size != 2 * length || sum_size != 3 * count) return -1;
    for (int64_t at = 0; at < count; at++)
        if (rows[at] >= table_rows) return -1;
    const float *first = others, *second = others + length;
    for (int64_t at = 0; at < count; at++, sums += 3) {
        if (rows[at] < 0) continue;
        const float *vector = table + rows[at] * length;
        const float *next = at + 1 < count && rows[at + 1] >= 0 ? table + rows[at + 1] * length : vector;
        floats parts[3][CHAINS] = {0};
        int64_t column = 0;
        for (; column + CHAINS * LANES <= length; column += CHAINS * LANES) {
            __builtin_prefetch(next + column);
            UNROLLED for (int chain = 0; chain < CHAINS; chain++) {
                const int64_t from = column + chain * LANES;
                const floats own = load(vector + from);
                parts[0][chain] += own * load(first + from);
                parts[1][chain] += own * load(second + from);
                parts[2][chain] += own * own;
            }
        }
        for (int which = 0; which < 3; which++)
            sums[which] = sum_of_lanes((parts[which][0] + parts[which][1]) + (parts[which][2] + parts[which][3]));
        for (; column < length; column++) {
            const float own = vector[column];
            sums[0] += own * first[column], sums[1] += own * second[column], sums[2] += own * own;
        }
        if (vector[0] != vector[0]) sums[0] = sums[1] = sums[2] = 0; /* the table has no vector in this row */
    }
    return 0;
}
