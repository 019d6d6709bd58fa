/* Steps through JSON text that ids.c and columns.c share. They check nothing that the general parser will. */
#pragma once
#include <stdbool.h>

#include "hash.h"

static inline bool is_digit(char each) { return (unsigned char)(each - '0') < 10; }

static inline const char *skip_space(const char *at, const char *end) {
    while (at < end && *at <= ' ' && (*at == ' ' || *at == '\n' || *at == '\r' || *at == '\t')) at++;
    return at;
}

/* Skip ASCII text that has no escapes. If the string holds nothing else, that leads to its closing quote. */
static inline const char *skip_plain_text(const char *at, const char *end) {
    while (at < end && *at >= ' ' && *at <= '~' && *at != '"' && *at != '\\') at++;
    return at;
}

static inline bool is_null(const char *at, const char *end) { return end - at >= 4 && !memcmp(at, "null", 4); }

/* The value of the next eight bytes if they are all digits, and otherwise -1. */
static inline int64_t eight_digits(const char *at) {
    uint64_t digits = bytes_at(at, 8) ^ 0x3030303030303030;
    if ((digits | (digits + 0x0606060606060606)) & 0xf0f0f0f0f0f0f0f0) return -1;
    digits = (digits * 10 + (digits >> 8)) & 0x00ff00ff00ff00ff;
    digits = (digits * 100 + (digits >> 16)) & 0x0000ffff0000ffff;
    return (int64_t)((digits * 10000 + (digits >> 32)) & 0xffffffff);
}

typedef struct {
    const char *at, *end;
    int64_t depth; /* 1 for the keys of the outermost object */
    const char *name;
    size_t length;
    bool escaped; /* whether the name has an escape, with which it could spell any other */
} cursor;

/* Move to the first character of the next key's value, at any depth. Returns false if there is none. */
static inline bool next_key(cursor *self) {
    const char *at = self->at, *end = self->end;
    while (at < end) {
        char each = *at++;
        self->depth += (each == '{' || each == '[') - (each == '}' || each == ']');
        if (each != '"') continue;
        self->name = at, self->escaped = false;
        for (; at < end && *at != '"'; at++)
            if (*at == '\\' && at + 1 < end) self->escaped = true, at++;
        if (at == end) return false;
        self->length = at - self->name;
        at = skip_space(at + 1, end);
        if (at < end && *at == ':') return (self->at = skip_space(at + 1, end)) < end;
    }
    return false;
}

static inline bool is_at_items(const cursor *self) { return self->length == 5 && !memcmp(self->name, "items", 5); }
