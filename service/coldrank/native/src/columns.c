/* A request's `items` as an object of columns, from JSON text to arrays, with no object per value.
 *
 * As in ids.c, only plain values are read here. A column with any other is left to the general parser.
 */
#include "core.h"
#include "json.h"

enum { LONGEST_NUMBER = 40, MOST_DIGITS = 19, EXACT_POWERS = 22, MOST_DECIMALS = 27 };

static inline const char *skip_digits(const char *at, const char *end) {
    while (end - at >= 8 && eight_digits(at) >= 0) at += 8;
    while (at < end && is_digit(*at)) at++;
    return at;
}

/* The end of a JSON number that is too short to be infinite, or NULL. */
static inline const char *skip_number(const char *start, const char *end) {
    const char *first = start + (*start == '-'), *at = skip_digits(first, end);
    if (at == first || (*first == '0' && at - first > 1)) return NULL;
    if (at < end && *at == '.') {
        first = at + 1;
        if ((at = skip_digits(first, end)) == first) return NULL;
    }
    if (at < end && (*at == 'e' || *at == 'E')) {
        first = at + 1 + (at + 1 < end && (at[1] == '-' || at[1] == '+'));
        if ((at = skip_digits(first, end)) == first || at - first > 2) return NULL;
    }
    return at - start <= LONGEST_NUMBER ? at : NULL;
}

/* Check and count the values that follow a `[`. Returns the end of the list, or NULL. */
static const char *skip_plain_list(const char *at, const char *end, int32_t *count) {
    for (*count = 1; (at = skip_space(at, end)) < end; ++*count) {
        if (*at == '"') {
            if ((at = skip_plain_text(at + 1, end)) == end || *at++ != '"') return NULL;
        } else if (!(at = is_null(at, end) ? at + 4 : skip_number(at, end))) {
            return NULL;
        }
        if ((at = skip_space(at, end)) == end || (*at != ',' && *at != ']')) return NULL;
        if (*at++ == ']') return at;
    }
    return NULL;
}

int64_t cr_scan_columns(const char *body, int64_t size, int32_t *columns, int64_t capacity) {
    if (size < 0 || size > INT32_MAX) return -1;
    int64_t found = -1;
    bool within_items = false;
    for (cursor key = {.at = body, .end = body + size}; next_key(&key);) {
        if (key.depth != 1 && !(key.depth == 2 && within_items)) continue;
        if (key.escaped) return -1;
        if (key.depth == 1) {
            if (!(within_items = is_at_items(&key))) continue;
            if (found >= 0 || *key.at != '{') return -1;
            found = 0;
            continue;
        }
        if (*key.at != '[') continue;
        const char *first = skip_space(key.at + 1, key.end);
        if (first == key.end || *first == ']') return -1; /* an empty list would pass for one that was taken out */
        int32_t count;
        const char *after = skip_plain_list(first, key.end, &count);
        if (!after) continue;
        if (found == capacity) return -1;
        int32_t places[] = {key.name - body, key.name + key.length - body, key.at - body, after - body, count};
        memcpy(columns + 5 * found++, places, sizeof places);
        key.at = after;
    }
    return found;
}

/* The double that is nearest to digits / 10^decimals, where that has more digits than a double holds.
 *
 * 10^n is 5^n 2^n. The quotient by 5^n gets 63 or 64 bits, of which the last tells whether it left a remainder. So it
 * is rounded once, and the power of two changes only the exponent. */
static double rounded_quotient(uint64_t digits, int decimals) {
    uint64_t fives = 1;
    for (int at = 0; at < decimals; at++) fives *= 5;
    int shift = __builtin_clzll(digits) + 63 - __builtin_clzll(fives);
    __uint128_t scaled = (__uint128_t)digits << shift;
    uint64_t quotient = (uint64_t)(scaled / fives), bits = (uint64_t)(1023 - shift - decimals) << 52;
    double power_of_two;
    memcpy(&power_of_two, &bits, sizeof bits);
    return (double)(quotient | ((__uint128_t)quotient * fives != scaled)) * power_of_two;
}

static inline const char *read_digits(const char *at, const char *end, uint64_t *value) {
    for (int64_t eight; end - at >= 8 && (eight = eight_digits(at)) >= 0; at += 8) *value = *value * 100000000 + eight;
    for (; at < end && is_digit(*at); at++) *value = *value * 10 + (*at - '0');
    return at;
}

/* Read a number exactly as the general parser does. Returns its end, or NULL if that would take more work. */
static inline const char *read_number(const char *start, const char *end, double *number) {
    static const double TENS[EXACT_POWERS + 1] = {1e0,  1e1,  1e2,  1e3,  1e4,  1e5,  1e6,  1e7,  1e8,  1e9,  1e10, 1e11,
                                                  1e12, 1e13, 1e14, 1e15, 1e16, 1e17, 1e18, 1e19, 1e20, 1e21, 1e22};
    uint64_t digits = 0, exponent = 0;
    const char *first = start + (*start == '-'), *at = read_digits(first, end, &digits);
    if (at == first) return NULL;
    int64_t count = *first == '0' ? 0 : at - first, decimals = 0;
    if (at < end && *at == '.') {
        const char *point = ++at;
        while (!count && at < end && *at == '0') at++;
        first = at, at = read_digits(at, end, &digits);
        count += at - first, decimals = at - point;
    }
    if (end - at > 1 && (*at == 'e' || *at == 'E')) {
        bool negative = *++at == '-';
        at = read_digits(at + (negative || *at == '+'), end, &exponent);
        if (exponent > 99) return NULL;
        decimals += negative ? (int64_t)exponent : -(int64_t)exponent;
    }
    if (count > MOST_DIGITS || decimals > MOST_DECIMALS || decimals < -EXACT_POWERS) return NULL;
    if (!digits)
        *number = 0;
    else if (digits <= 1ULL << 53 && decimals <= EXACT_POWERS) /* both are exact, so the result is rounded once */
        *number = decimals < 0 ? (double)digits * TENS[-decimals] : (double)digits / TENS[decimals];
    else if (decimals >= 0)
        *number = rounded_quotient(digits, (int)decimals);
    else
        return NULL;
    if (*start == '-') *number = -*number;
    return at;
}

int32_t cr_read_numbers(const char *body, int64_t size, int64_t start, double *numbers, int64_t count) {
    if (start < 0 || start >= size) return -1;
    const char *at = body + start + 1, *end = body + size;
    for (int64_t row = 0; row < count; row++) {
        if ((at = skip_space(at, end)) == end) return -1;
        if (is_null(at, end))
            numbers[row] = __builtin_nan(""), at += 4;
        else if (!(at = read_number(at, end, &numbers[row])))
            return -1;
        if ((at = skip_space(at, end)) == end || *at++ != (row + 1 < count ? ',' : ']')) return -1;
    }
    return 0;
}
