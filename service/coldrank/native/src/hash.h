/* XXH3-64 with seed 0, for 1 to 128 bytes, after the xxHash specification. It gives the keys of ids that are text. */
#pragma once
#include <stdint.h>
#include <string.h>

enum { LONGEST_HASHED = 128 };
_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "bundles and hashes are little-endian");

static const char SECRET[] =
    "\xb8\xfe\x6c\x39\x23\xa4\x4b\xbe\x7c\x01\x81\x2c\xf7\x21\xad\x1c\xde\xd4\x6d\xe9\x83\x90\x97\xdb\x72\x40\xa4\xa4"
    "\xb7\xb3\x67\x1f\xcb\x79\xe6\x4e\xcc\xc0\xe5\x78\x82\x5a\xd0\x7d\xcc\xff\x72\x21\xb8\x08\x46\x74\xf7\x43\x24\x8e"
    "\xe0\x35\x90\xe6\x81\x3a\x26\x4c\x3c\x28\x52\xbb\x91\xc3\x00\xcb\x88\xd0\x65\x8b\x1b\x53\x2e\xa3\x71\x64\x48\x97"
    "\xa2\x0d\xf9\x4e\x38\x19\xef\x46\xa9\xde\xac\xd8\xa8\xfa\x76\x3f\xe3\x9c\x34\x3f\xf9\xdc\xbb\xc7\xc7\x0b\x4f\x1d"
    "\x8a\x51\xe0\x4b\xcd\xb4\x59\x31\xc8\x9f\x7e\xc9\xd9\x78\x73\x64";

static inline uint64_t bytes_at(const char *from, size_t count) {
    uint64_t value = 0;
    memcpy(&value, from, count);
    return value;
}

static inline uint64_t secret_pair(size_t at, size_t count) {
    return bytes_at(SECRET + at, count) ^ bytes_at(SECRET + at + count, count);
}

static inline uint64_t folded_product(uint64_t a, uint64_t b) {
    __uint128_t product = (__uint128_t)a * b;
    return (uint64_t)product ^ (uint64_t)(product >> 64);
}

static inline uint64_t mix_sixteen(const char *text, size_t secret) {
    return folded_product(bytes_at(text, 8) ^ bytes_at(SECRET + secret, 8),
                          bytes_at(text + 8, 8) ^ bytes_at(SECRET + secret + 8, 8));
}

static inline uint64_t hash_text(const char *text, size_t size) {
    uint64_t hash;
    if (size <= 3) {
        hash = bytes_at(text + size - 1, 1) | size << 8 | bytes_at(text, 1) << 16 | bytes_at(text + size / 2, 1) << 24;
        hash ^= secret_pair(0, 4);
        hash = (hash ^ hash >> 33) * 0xC2B2AE3D27D4EB4F;
        hash = (hash ^ hash >> 29) * 0x165667B19E3779F9;
        return hash ^ hash >> 32;
    }
    if (size <= 8) {
        hash = (bytes_at(text + size - 4, 4) | bytes_at(text, 4) << 32) ^ secret_pair(8, 8);
        hash = (hash ^ (hash << 49 | hash >> 15) ^ (hash << 24 | hash >> 40)) * 0x9FB21C651E98DF25;
        hash = (hash ^ ((hash >> 35) + size)) * 0x9FB21C651E98DF25;
        return hash ^ hash >> 28;
    }
    if (size <= 16) {
        uint64_t low = bytes_at(text, 8) ^ secret_pair(24, 8), high = bytes_at(text + size - 8, 8) ^ secret_pair(40, 8);
        hash = size + __builtin_bswap64(low) + high + folded_product(low, high);
    } else {
        hash = size * 0x9E3779B185EBCA87;
        for (size_t round = 0; 32 * round < size; round++)
            hash += mix_sixteen(text + 16 * round, 32 * round) +
                    mix_sixteen(text + size - 16 * (round + 1), 32 * round + 16);
    }
    hash = (hash ^ hash >> 37) * 0x165667919E3779F9;
    return hash ^ hash >> 32;
}
