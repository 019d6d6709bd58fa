/* Making keys for tuples, and looking up keys in the hash table that features/index.py builds. */
#include <stdatomic.h>

#include "core.h"
#include "pool.h"

enum {
    PIECE = 256,           /* keys that a thread takes at a time */
    WORTH_A_THREAD = 4096, /* keys */
};

typedef struct {
    const cr_index *index;
    const int64_t *wanted;
    int32_t *found;
    int64_t count;
    _Atomic int64_t claimed;
    _Atomic int damaged;
} search;

static inline int64_t home_of(int64_t key, int bits) {
    return (int64_t)((uint64_t)key * 0x9E3779B97F4A7C15 >> (64 - bits));
}

/* All the keys take their first probe, then those that are still pending take their second, and so on. No branch
 * depends on whether a key is there, and each pass asks for the memory that the next one reads. */
static int find_piece(const cr_index index, const int64_t *wanted, int32_t *found, int count) {
    int pending[PIECE];
    for (int at = 0; at < count; at++) {
        pending[at] = at;
        __builtin_prefetch(&index.slots[home_of(wanted[at], index.bits)]);
    }
    for (int64_t probe = 0; count; probe++) {
        int occupied = 0;
        for (int number = 0; number < count; number++) {
            const int at = pending[number];
            const int64_t slot = home_of(wanted[at], index.bits) + probe;
            if (slot >= index.slot_count || index.slots[slot] >= index.key_count) return -1;
            const int32_t position = index.slots[slot], empty = -(position < 0);
            __builtin_prefetch(&index.keys[position & ~empty]);
            found[at] = position | empty;
            pending[occupied] = at;
            occupied += position >= 0;
        }
        count = 0;
        for (int number = 0; number < occupied; number++) {
            const int at = pending[count] = pending[number];
            count += index.keys[found[at]] != wanted[at];
        }
    }
    return 0;
}

static void take_pieces(void *argument) {
    search *job = argument;
    for (int64_t start; (start = atomic_fetch_add(&job->claimed, PIECE)) < job->count;) {
        int count = job->count - start < PIECE ? (int)(job->count - start) : PIECE;
        if (find_piece(*job->index, job->wanted + start, job->found + start, count)) job->damaged = 1;
    }
}

int32_t cr_find(const cr_index *index, const int64_t *wanted, int64_t count, int32_t *found, int32_t threads) {
    if (index->bits < 1 || index->bits > 40 || index->slot_count < (int64_t)1 << index->bits) return -1;
    search job = {index, wanted, found, count, 0, 0};
    int64_t sharers = count / WORTH_A_THREAD < threads ? count / WORTH_A_THREAD : threads;
    if (sharers > 1)
        share_work(take_pieces, &job, (int)sharers, threads, true);
    else
        take_pieces(&job);
    return -job.damaged;
}

int32_t cr_pair_keys(const int64_t *left, int64_t left_rows, int64_t left_width, const int64_t *right,
                     int64_t right_rows, int64_t right_width, int64_t *keys, int64_t rows) {
    const uint64_t odd = 0xD6E8FEB86659FD93;
    if ((left_rows != 1 && left_rows != rows) || (right_rows != 1 && right_rows != rows)) return -1;
    for (int64_t row = 0; row < rows; row++) {
        const int64_t *firsts = left + (left_rows == 1 ? 0 : row * left_width);
        const int64_t *seconds = right + (right_rows == 1 ? 0 : row * right_width);
        for (const int64_t *first = firsts; first < firsts + left_width; first++) {
            uint64_t mixed = ((uint64_t)*first ^ odd) * odd;
            mixed = (mixed ^ mixed >> 32) * odd;
            for (const int64_t *second = seconds; second < seconds + right_width; second++)
                *keys++ = *first == INT64_MIN || *second == INT64_MIN ? INT64_MIN : (int64_t)(mixed + *second);
        }
    }
    return 0;
}
