/* Finding the rows of timed features, ages, and standardising. features/timed.py says what the values mean. */
#include "timed.h"

int find_rows(const cr_rows *table, int64_t width, const int64_t *keys, int64_t count, const int64_t **rows) {
    int32_t found[PIECE];
    memset(rows, 0, (size_t)count * sizeof *rows);
    for (const cr_layer *layer = table->layers; layer < table->layers + table->count; layer++) {
        if (layer->width != width || layer->index->key_count > layer->size / width) return -1;
        if (cr_find(layer->index, keys, count, found, 1)) return -1;
        const uintptr_t start = (uintptr_t)layer->rows, bytes = (uintptr_t)width * sizeof **rows;
        for (int64_t at = 0; at < count; at++) {
            const uintptr_t kept = -(uintptr_t)(found[at] < 0); /* a branch here would often be mispredicted */
            rows[at] = (const int64_t *)(((uintptr_t)rows[at] & kept) | ((start + found[at] * bytes) & ~kept));
        }
    }
    for (int64_t at = 0; at < count; at++)
        if (rows[at]) prefetch_bytes(rows[at], width * (int64_t)sizeof **rows);
    return 0;
}

int32_t cr_ages(const double *seconds, int64_t second_count, const int64_t *times, int64_t time_count, float *values,
                int64_t count) {
    if ((second_count != 1 && second_count != count) || (time_count != 1 && time_count != count)) return -1;
    for (int64_t first = 0; first < count; first += LANES) {
        const int lanes = count - first < LANES ? (int)(count - first) : LANES;
        floats minutes;
        UNROLLED for (int lane = 0; lane < LANES; lane++) {
            const int64_t at = first + (lane < lanes ? lane : 0);
            const double now = (double)times[time_count == 1 ? 0 : at] * 1e-6;
            minutes[lane] = (float)(now - seconds[second_count == 1 ? 0 : at]) * (1.f / 60);
        }
        const floats ages = logarithm(1 + minimum(maximum(minutes, splat(0)), splat(1e9f))); /* a NaN becomes 0 */
        for (int lane = 0; lane < lanes; lane++) *values++ = ages[lane], *values++ = minutes[lane] != minutes[lane];
    }
    return 0;
}

int32_t cr_standardise(const float *values, int64_t count, int64_t width, const float *figures, float *target,
                       int64_t start, int64_t target_width) {
    if (start < 0 || width < 0 || start + width > target_width) return -1;
    const float *low = figures, *high = low + width, *mean = high + width, *factor = mean + width;
    for (target += start; count-- > 0; values += width, target += target_width) {
        for (int64_t next = 0; width >= LANES && next < width; next += LANES) {
            const int64_t at = next + LANES < width ? next : width - LANES; /* the last two may overlap */
            const floats held = minimum(maximum(load(values + at), load(low + at)), load(high + at));
            store(target + at, (held - load(mean + at)) * load(factor + at));
        }
        for (int64_t at = 0; width < LANES && at < width; at++) {
            const float value = at_least(values[at], low[at]);
            target[at] = ((value < high[at] ? value : high[at]) - mean[at]) * factor[at];
        }
    }
    return 0;
}
