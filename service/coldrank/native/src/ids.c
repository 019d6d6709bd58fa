/* A request's item ids, from JSON text to keys and back, with no object per id.
 *
 * Only plain ids are read here: integers, and short ASCII text with no escapes. For anything else the scan gives up,
 * and the general parser reads the request, so every check and message has one home. features/values.py defines keys.
 */
#include <strings.h>

#include "core.h"
#include "json.h"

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
    const char *text = quote + 1, *at = skip_plain_text(text, end);
    size_t size = at - text;
    if (at == end || *at != '"' || size == 0 || size > LONGEST_HASHED) return NULL;
    if (read_integer(text, at, key) != at) {
        if (needs_closer_look(text, size)) return NULL;
        *key = (int64_t)hash_text(text, size);
    }
    return at + 1;
}

/* Read the ids that follow a `[`, and with `gaps` also nulls. Returns the end of the list, or NULL. */
static const char *read_list(const char *body, const char *at, const char *end, bool gaps, int64_t *keys,
                             int32_t *spans, int64_t capacity, int64_t *count) {
    for (int64_t id = 0; id < capacity; id++) {
        if ((at = skip_space(at, end)) == end) return NULL;
        spans[2 * id] = (int32_t)(at - body);
        if (gaps && is_null(at, end)) {
            keys[id] = INT64_MIN, at += 4;
        } else {
            at = *at == '"' ? read_text(at, end, &keys[id]) : read_integer(at, end, &keys[id]);
            if (!at || keys[id] == INT64_MIN) return NULL;
        }
        spans[2 * id + 1] = (int32_t)(at - body);
        if ((at = skip_space(at, end)) == end || (*at != ',' && *at != ']')) return NULL;
        if (*at++ == ']') return *count = id + 1, at;
    }
    return NULL;
}

int64_t cr_scan_ids(const char *body, int64_t size, int64_t *keys, int32_t *spans, int64_t capacity, int32_t *list) {
    if (size < 0 || size > INT32_MAX) return -1;
    int64_t count = -1;
    for (cursor key = {.at = body, .end = body + size}; next_key(&key);) {
        if (key.depth != 1) continue;
        if (key.escaped) return -1;
        if (!is_at_items(&key)) continue;
        if (count >= 0 || *key.at != '[') return -1;
        list[0] = (int32_t)(key.at - body);
        if (!(key.at = read_list(body, key.at + 1, key.end, false, keys, spans, capacity, &count))) return -1;
        list[1] = (int32_t)(key.at - body);
    }
    return count;
}

int32_t cr_read_keys(const char *body, int64_t size, int64_t start, int64_t *keys, int32_t *spans, int64_t count) {
    if (size > INT32_MAX || start < 0 || start >= size) return -1;
    int64_t found;
    return read_list(body, body + start + 1, body + size, true, keys, spans, count, &found) && found == count ? 0 : -1;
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
