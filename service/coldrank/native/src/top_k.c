/* The best k of many values: a histogram rules out most of them, and a merge sort orders the rest. */
#include <stdlib.h>

#include "core.h"

enum { BUCKETS = 512 };

typedef struct {
    double value;
    int64_t position;
} entry;

/* It never falls as the value rises, and is a valid bucket whatever the value. */
static inline int bucket_of(double value, double lowest, double scale) {
    double place = (value - lowest) * scale;
    return (int)(place > 0 ? (place < BUCKETS - 1 ? place : BUCKETS - 1) : 0);
}

/* Largest first, and stable. Returns whichever of the two arrays holds the result. */
static entry *merge_sort(entry *from, entry *to, int64_t count) {
    for (int64_t run = 1; run < count; run *= 2) {
        for (int64_t start = 0; start < count; start += 2 * run) {
            int64_t middle = start + run < count ? start + run : count;
            int64_t end = middle + run < count ? middle + run : count;
            int64_t left = start, right = middle, at = start;
            while (left < middle && right < end) {
                int64_t from_right = from[right].value > from[left].value;
                to[at++] = from[left + (right - left) * from_right];
                right += from_right, left += 1 - from_right;
            }
            while (left < middle) to[at++] = from[left++];
            while (right < end) to[at++] = from[right++];
        }
        entry *sorted = to;
        to = from, from = sorted;
    }
    return from;
}

int32_t cr_top_k(const double *values, int64_t count, int64_t *positions, int64_t best) {
    if (best < 0 || best > count) return -1;
    if (best == 0) return 0;
    /* The range of a few values is enough, since those outside it land in the first or the last bucket. */
    double lowest = values[0], highest = values[0];
    for (int64_t at = 0; at < count; at += count / 256 + 1) {
        lowest = values[at] < lowest ? values[at] : lowest;
        highest = values[at] > highest ? values[at] : highest;
    }
    double scale = (BUCKETS - 1) / (highest - lowest);
    int64_t sizes[BUCKETS] = {0}, kept = 0, taken = 0;
    for (int64_t at = 0; at < count; at++) sizes[bucket_of(values[at], lowest, scale)]++;
    int threshold = BUCKETS;
    while (kept < best) kept += sizes[--threshold];

    entry *entries = malloc((2 * kept + 1) * sizeof *entries);
    if (!entries) return -1;
    for (int64_t at = 0; at < count && taken < kept; at++) {
        entries[taken] = (entry){values[at], at};
        taken += bucket_of(values[at], lowest, scale) >= threshold;
    }
    const entry *sorted = merge_sort(entries, entries + kept, taken);
    for (int64_t at = 0; at < best; at++) positions[at] = sorted[at].position;
    free(entries);
    return 0;
}
