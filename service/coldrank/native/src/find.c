/* Looking up keys in the hash table that features/index.py builds. */
#include "core.h"

enum { AHEAD = 16 }; /* keys between asking for memory and reading it */

static inline int64_t home_of(int64_t key, int bits) {
    return (int64_t)((uint64_t)key * 0x9E3779B97F4A7C15 >> (64 - bits));
}

int32_t cr_find(const int64_t *keys, int64_t key_count, const int32_t *slots, int64_t slot_count, int32_t bits,
                const int64_t *wanted, int64_t count, int32_t *found) {
    if (bits < 1 || bits > 40 || slot_count < (int64_t)1 << bits) return -1;
    for (int64_t at = -2 * AHEAD; at < count; at++) {
        if (at + 2 * AHEAD < count) __builtin_prefetch(&slots[home_of(wanted[at + 2 * AHEAD], bits)]);
        if (at + AHEAD >= 0 && at + AHEAD < count) {
            const int32_t *soon = &slots[home_of(wanted[at + AHEAD], bits)];
            if (*soon >= 0 && *soon < key_count) __builtin_prefetch(&keys[*soon]);
        }
        if (at < 0) continue;
        for (int64_t slot = home_of(wanted[at], bits);; slot++) {
            if (slot == slot_count || slots[slot] >= key_count) return -1;
            if (slots[slot] < 0 || keys[slots[slot]] == wanted[at]) {
                found[at] = slots[slot] < 0 ? -1 : slots[slot];
                break;
            }
        }
    }
    return 0;
}
