/* Looking up keys in the hash table that features/index.py builds. */
#include <stdatomic.h>

#include "core.h"
#include "pool.h"

enum {
    AHEAD = 16,              /* keys between asking for memory and reading it */
    PIECE = 512,             /* keys that a thread takes at a time */
    WORTH_A_THREAD = 4096,   /* keys */
};

typedef struct {
    const int64_t *keys, *wanted;
    const int32_t *slots;
    int32_t *found, bits;
    int64_t key_count, slot_count, count;
    _Atomic int64_t claimed;
    _Atomic int damaged;
} search;

static inline int64_t home_of(int64_t key, int bits) {
    return (int64_t)((uint64_t)key * 0x9E3779B97F4A7C15 >> (64 - bits));
}

static int find_piece(const search *job, const int64_t *wanted, int32_t *found, int64_t count) {
    const int64_t *keys = job->keys, key_count = job->key_count;
    const int32_t *slots = job->slots, bits = job->bits;
    for (int64_t at = -2 * AHEAD; at < count; at++) {
        if (at + 2 * AHEAD < count) __builtin_prefetch(&slots[home_of(wanted[at + 2 * AHEAD], bits)]);
        if (at + AHEAD >= 0 && at + AHEAD < count) {
            int32_t soon = slots[home_of(wanted[at + AHEAD], bits)];
            if (soon >= 0 && soon < key_count) __builtin_prefetch(&keys[soon]);
        }
        if (at < 0) continue;
        for (int64_t slot = home_of(wanted[at], bits);; slot++) {
            int64_t position = slot < job->slot_count ? slots[slot] : key_count;
            if (position >= key_count) return -1;
            if (position < 0 || keys[position] == wanted[at]) {
                found[at] = position < 0 ? -1 : (int32_t)position;
                break;
            }
        }
    }
    return 0;
}

static void take_pieces(void *argument) {
    search *job = argument;
    for (int64_t start; (start = atomic_fetch_add(&job->claimed, PIECE)) < job->count;) {
        int64_t count = job->count - start < PIECE ? job->count - start : PIECE;
        if (find_piece(job, job->wanted + start, job->found + start, count)) job->damaged = 1;
    }
}

int32_t cr_find(const int64_t *keys, int64_t key_count, const int32_t *slots, int64_t slot_count, int32_t bits,
                const int64_t *wanted, int64_t count, int32_t *found, int32_t threads) {
    if (bits < 1 || bits > 40 || slot_count < (int64_t)1 << bits) return -1;
    search job = {keys, wanted, slots, found, bits, key_count, slot_count, count, 0, 0};
    int64_t sharers = count / WORTH_A_THREAD < threads ? count / WORTH_A_THREAD : threads;
    if (sharers > 1)
        share_work(take_pieces, &job, (int)sharers, threads, true);
    else
        take_pieces(&job);
    return -job.damaged;
}
