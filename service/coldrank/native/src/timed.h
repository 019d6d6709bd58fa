/* What the files that read timed features share. Times are stamps, as in features/stamps.py. */
#pragma once
#include "core.h"
#include "simd.h"

enum { PIECE = 256, MOST_HALF_LIVES = 8 };

/* Each key's row in the last layer that has it, or NULL, for at most PIECE keys. Returns 0, or -1. */
int find_rows(const cr_rows *table, int64_t width, const int64_t *keys, int64_t count, const int64_t **rows);

INLINE void prefetch_bytes(const void *start, int64_t size) {
    for (int64_t offset = 0; offset < size; offset += 64) __builtin_prefetch((const char *)start + offset);
    __builtin_prefetch((const char *)start + size - 1);
}

INLINE float at_least(float value, float least) { return value > least ? value : least; }

/* Microseconds, or 0 if `since` is the later one. The conversion is a signed one, which takes a single instruction. */
INLINE float elapsed(int64_t moment, int64_t since) {
    return moment > since ? (float)(int64_t)(((uint64_t)moment - (uint64_t)since) & INT64_MAX) : 0;
}

/* 2 to the power of -x for x >= 0, within 4e-6 of itself. Past 100 it is as at 100. */
INLINE floats halved(floats x) {
    x = minimum(x, splat(100));
    ints whole = __builtin_convertvector(x + 0.5f, ints);
    floats rest = (__builtin_convertvector(whole, floats) - x) * 0.69314718f;
    floats power = 1.f + rest * (1.f + rest * (0.5f + rest * (1.f / 6 + rest * (1.f / 24 + rest * (1.f / 120)))));
    return power * (floats)((127 - whole) << 23);
}
