/* A candidate's number as the values that a model reads. features/candidates.py defines them. */
#include "core.h"

static inline double clipped(double value, double low, double high) {
    value = value > low ? value : low; /* a NaN becomes the lowest */
    return value < high ? value : high;
}

int32_t cr_ranks(const double *numbers, int64_t count, const double *edges, int64_t edge_count, float *target,
                 int64_t start, int64_t target_width) {
    if (edge_count < 3 || start < 0 || start + 3 > target_width) return -1;
    const double step = 3.0 / (double)(edge_count - 1), inner = 1.5 - step, steepness = 2 / step;
    target += start;
    for (int64_t row = 0; row < count; row++, target += target_width) {
        const double number = numbers[row], present = number == number;
        int64_t bucket = 0; /* counted, since a search would mispredict its branches */
        for (int64_t at = 1; at < edge_count - 1; at++) bucket += edges[at] <= number;
        const double within = clipped((number - edges[bucket]) / (edges[bucket + 1] - edges[bucket]), 0, 1);
        const double rank = present * (((double)bucket + within) * step - 1.5);
        target[0] = (float)rank;
        target[1] = (float)((rank - clipped(rank, -inner, inner)) * steepness);
        target[2] = (float)present;
    }
    return 0;
}
