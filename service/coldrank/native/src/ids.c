/* A request's item ids, from JSON text to keys and back, with no object per id.
 *
 * Only plain ids are read here: integers, and short ASCII text with no escapes. For anything else the scan gives up,
 * and the general parser reads the request, so every check and message has one home. features/values.py defines keys.
 */
#include <stdbool.h>
#include <strings.h>

#include "core.h"
#include "hash.h"

static inline bool is_digit(char each) { return (unsigned char)(each - '0') < 10; }

static inline const char *skip_space(const char *at, const char *end) {
    while (at < end && *at <= ' ' && (*at == ' ' || *at == '\n' || *at == '\r' || *at == '\t')) at++;
    return at;
}

/* The value of the next eight bytes if they are all digits, and otherwise -1. */
static inline int64_t eight_digits(const char *at) {
    uint64_t digits = bytes_at(at, 8) ^ 0x3030303030303030;
    if ((digits | (digits + 0x0606060606060606)) & 0xf0f0f0f0f0f0f0f0) return -1;
    digits = (digits * 10 + (digits >> 8)) & 0x00ff00ff00ff00ff;
    digits = (digits * 100 + (digits >> 16)) & 0x0000ffff0000ffff;
    return (int64_t)((digits * 10000 + (digits >> 32)) & 0xffffffff);
}

/* Read an integer without leading zeros, which is its own key if it fits in 64 signed bits. Returns its end, or NULL
 * if there is none or it needs a closer look. */
static inline const char *read_integer(const char *start, const char *end, int64_t *key) {
    bool negative = *start == '-';
    const char *first = start + negative, *at = first;
    uint64_t value = 0;
    for (int64_t eight; end - at >= 8 && (eight = eight_digits(at)) >= 0; at += 8) value = value * 100000000 + eight;
    for (; at < end && is_digit(*at); at++) value = value * 10 + (*at - '0');
    size_t digits = at - first;
    if (!digits || (*first == '0' && (digits > 1 || negative))) return NULL;
    if (digits <= 19 && value <= INT64_MAX)
        *key = negative ? -(int64_t)value : (int64_t)value;
    else if (!negative && (digits == 19 || (digits == 20 && memcmp(first, "18446744073709551615", 20) <= 0)))
        *key = (int64_t)hash_text(first, digits);
    else
        return NULL;
    return at;
}

/* Whether text that read_integer did not take whole could still mean an integer, a flag or nothing. */
static bool needs_closer_look(const char *text, size_t size) {
    if (text[0] == ' ' || text[size - 1] == ' ') return true;
    if ((size == 4 && !strncasecmp(text, "true", 4)) || (size == 5 && !strncasecmp(text, "false", 5))) return true;
    size_t at = text[0] == '-';
    while (at < size && is_digit(text[at])) at++;
    return at < size ? text[at] == '.' : text[0] == '-';
}

/* Read an id in quotes. Returns its end, or NULL. */
static const char *read_text(const char *quote, const char *end, int64_t *key) {
    const char *text = quote + 1, *at = text;
    while (at < end && *at >= ' ' && *at <= '~' && *at != '"' && *at != '\\') at++;
    size_t size = at - text;
    if (at == end || *at != '"' || size == 0 || size > LONGEST_HASHED) return NULL;
    if (read_integer(text, at, key) != at) {
        if (needs_closer_look(text, size)) return NULL;
        *key = (int64_t)hash_text(text, size);
    }
    return at + 1;
}

/* Read the ids that follow a `[`. Returns the end of the list, or NULL. */
static const char *read_list(const char *body, const char *at, const char *end, int64_t *keys, int32_t *spans,
                             int64_t capacity, int64_t *count) {
    for (int64_t id = 0; id < capacity; id++) {
        if ((at = skip_space(at, end)) == end) return NULL;
        spans[2 * id] = (int32_t)(at - body);
        at = *at == '"' ? read_text(at, end, &keys[id]) : read_integer(at, end, &keys[id]);
        if (!at || keys[id] == INT64_MIN) return NULL;
        spans[2 * id + 1] = (int32_t)(at - body);
        if ((at = skip_space(at, end)) == end || (*at != ',' && *at != ']')) return NULL;
        if (*at++ == ']') return *count = id + 1, at;
    }
    return NULL;
}

int64_t cr_scan_ids(const char *body, int64_t size, int64_t *keys, int32_t *spans, int64_t capacity, int32_t *list) {
    if (size < 0 || size > INT32_MAX) return -1;
    int64_t count = -1, depth = 0;
    for (const char *at = body, *end = body + size; at < end;) {
        char each = *at++;
        depth += (each == '{' || each == '[') - (each == '}' || each == ']');
        if (each != '"') continue;
        const char *name = at;
        bool escaped = false;
        for (; at < end && *at != '"'; at++)
            if (*at == '\\' && at + 1 < end) escaped = true, at++;
        if (at == end) return -1;
        size_t length = at - name;
        at = skip_space(at + 1, end);
        if (depth != 1 || at == end || *at != ':') continue;
        if (escaped) return -1; /* it could spell "items" */
        if (length != 5 || memcmp(name, "items", 5)) continue;
        at = skip_space(at + 1, end);
        if (count >= 0 || at == end || *at != '[') return -1;
        list[0] = (int32_t)(at - body);
        if (!(at = read_list(body, at + 1, end, keys, spans, capacity, &count))) return -1;
        list[1] = (int32_t)(at - body);
    }
    return count;
}

int64_t cr_join_ids(const char *body, int64_t size, const int32_t *spans, int64_t count, char *text, int64_t capacity) {
    if (capacity < 2) return -1;
    int64_t length = 1;
    for (int64_t at = 0; at < count; at++) {
        int64_t start = spans[2 * at], end = spans[2 * at + 1];
        if (start < 0 || end < start || end > size || length + end - start + 1 > capacity) return -1;
        memcpy(text + length, body + start, end - start);
        length += end - start;
        text[length++] = ',';
    }
    length += count <= 0;
    text[0] = '[', text[length - 1] = ']';
    return length;
}
