/* Vectors of the instruction set that a file is being compiled for. The build defines ISA_<name>.
 *
 * Arithmetic uses the compiler's vector types. Only what those cannot say is written per instruction set.
 * `maximum` and `minimum` give NaN if their second operand is NaN.
 */
#pragma once
#include <stdint.h>
#include <string.h>

#if defined(ISA_avx512)
#include <immintrin.h>
#define LANES 16
#define BLOCK_ROWS 8
#define BLOCK_VECTORS 2
#elif defined(ISA_avx2)
#include <immintrin.h>
#define LANES 8
#define BLOCK_ROWS 6
#define BLOCK_VECTORS 2
#elif defined(ISA_neon)
#include <arm_neon.h>
#define LANES 4
#define BLOCK_ROWS 4
#define BLOCK_VECTORS 4
#else
#define LANES 4
#define BLOCK_ROWS 4
#define BLOCK_VECTORS 2
#endif

typedef float floats __attribute__((vector_size(4 * LANES)));
typedef int32_t ints __attribute__((vector_size(4 * LANES)));
typedef uint32_t words __attribute__((vector_size(4 * LANES)));

#define INLINE static inline __attribute__((always_inline, unused))
#define UNROLLED _Pragma("GCC unroll 16")

INLINE floats load(const void *from) {
    floats value;
    memcpy(&value, from, sizeof value);
    return value;
}

INLINE void store(void *to, floats value) { memcpy(to, &value, sizeof value); }
INLINE floats splat(float value) { return value - (floats){0}; }
INLINE floats choose(ints mask, floats yes, floats no) { return (floats)((mask & (ints)yes) | (~mask & (ints)no)); }
INLINE floats magnitude(floats value) { return (floats)((ints)value & 0x7fffffff); }

/* The vector at a column of a row, with zeros in place of what lies past the row's width. */
INLINE floats load_within(const float *row, int column, int width) {
    static const int32_t lanes[16] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    return (floats)((ints)load(row + column) & ((ints)load(lanes) < width - column));
}

INLINE float half_to_float(uint16_t half) {
    uint32_t sign = (uint32_t)(half & 0x8000) << 16, bits = (uint32_t)(half & 0x7fff) << 13;
    float value;
    memcpy(&value, &bits, sizeof value);
    value *= 0x1p112f; /* the difference between the two formats' exponent biases */
    memcpy(&bits, &value, sizeof bits);
    bits |= sign | ((half & 0x7c00) == 0x7c00 ? 0x7f800000 : 0);
    memcpy(&value, &bits, sizeof value);
    return value;
}

#if defined(ISA_avx512)

INLINE floats load_halves(const void *from) { return (floats)_mm512_cvtph_ps(_mm256_loadu_si256(from)); }
INLINE floats maximum(floats a, floats b) { return (floats)_mm512_max_ps((__m512)a, (__m512)b); }
INLINE floats minimum(floats a, floats b) { return (floats)_mm512_min_ps((__m512)a, (__m512)b); }
INLINE ints larger(ints a, ints b) { return (ints)_mm512_max_epi32((__m512i)a, (__m512i)b); }
INLINE float sum_of_lanes(floats value) { return _mm512_reduce_add_ps((__m512)value); }
INLINE int32_t largest_lane(ints value) { return _mm512_reduce_max_epi32((__m512i)value); }

#elif defined(ISA_avx2)

INLINE floats load_halves(const void *from) { return (floats)_mm256_cvtph_ps(_mm_loadu_si128(from)); }
INLINE floats maximum(floats a, floats b) { return (floats)_mm256_max_ps((__m256)a, (__m256)b); }
INLINE floats minimum(floats a, floats b) { return (floats)_mm256_min_ps((__m256)a, (__m256)b); }
INLINE ints larger(ints a, ints b) { return (ints)_mm256_max_epi32((__m256i)a, (__m256i)b); }

INLINE float sum_of_lanes(floats value) {
    __m128 four = _mm_add_ps(_mm256_castps256_ps128((__m256)value), _mm256_extractf128_ps((__m256)value, 1));
    __m128 two = _mm_add_ps(four, _mm_movehl_ps(four, four));
    return _mm_cvtss_f32(_mm_add_ss(two, _mm_movehdup_ps(two)));
}

INLINE int32_t largest_lane(ints value) {
    __m128i four = _mm_max_epi32(_mm256_castsi256_si128((__m256i)value), _mm256_extracti128_si256((__m256i)value, 1));
    __m128i two = _mm_max_epi32(four, _mm_shuffle_epi32(four, 0x4e));
    return _mm_cvtsi128_si32(_mm_max_epi32(two, _mm_shuffle_epi32(two, 0xb1)));
}

#elif defined(ISA_neon)

INLINE floats load_halves(const void *from) { return (floats)vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(from))); }
INLINE floats maximum(floats a, floats b) { return (floats)vmaxq_f32((float32x4_t)a, (float32x4_t)b); }
INLINE floats minimum(floats a, floats b) { return (floats)vminq_f32((float32x4_t)a, (float32x4_t)b); }
INLINE ints larger(ints a, ints b) { return (ints)vmaxq_s32((int32x4_t)a, (int32x4_t)b); }
INLINE float sum_of_lanes(floats value) { return vaddvq_f32((float32x4_t)value); }
INLINE int32_t largest_lane(ints value) { return vmaxvq_s32((int32x4_t)value); }

#else

INLINE floats load_halves(const void *from) {
    const uint16_t *half = from;
    return (floats){half_to_float(half[0]), half_to_float(half[1]), half_to_float(half[2]), half_to_float(half[3])};
}

INLINE floats maximum(floats a, floats b) { return choose(a > b, a, b); }
INLINE floats minimum(floats a, floats b) { return choose(a < b, a, b); }
INLINE float sum_of_lanes(floats value) { return (value[0] + value[2]) + (value[1] + value[3]); }

#endif

/* Adding this to a float below 2^22 rounds it, and leaves the integer in the low bits of the sum. */
#define ROUNDER 12582912.0f

INLINE floats logarithm(floats x) {
    ints exponent = (ints)((words)x - 0x3f3504f3) >> 23; /* so that the mantissa lies in [sqrt(1/2), sqrt(2)) */
    floats mantissa = (floats)((words)x - ((words)exponent << 23));
    floats s = (mantissa - 1.0f) / (mantissa + 1.0f), square = s * s; /* log m = 2 atanh s */
    floats series = 2.0f + square * (2.0f / 3 + square * (2.0f / 5 + square * (2.0f / 7 + square * (2.0f / 9))));
    floats result = s * series + __builtin_convertvector(exponent, floats) * 0.69314718f;
    floats outside = choose(x > 0.0f, x, choose(x == 0.0f, splat(-__builtin_inff()), splat(__builtin_nanf(""))));
    return choose((x > 0.0f) & (x < __builtin_inff()), result, outside);
}

INLINE floats sigmoid(floats logit) {
    floats x = minimum(splat(87), maximum(splat(-87), -logit));
    floats rounded = x * 1.44269504f + ROUNDER, n = rounded - ROUNDER; /* exp x = 2^n exp r */
    floats r = x - n * 0.693359375f + n * 2.12194440e-4f;
    floats tail = 1.0f / 24 + r * (1.0f / 120 + r * (1.0f / 720 + r * (1.0f / 5040)));
    floats series = 1.0f + r * (1.0f + r * (0.5f + r * (1.0f / 6 + r * tail)));
    return 1.0f / (1.0f + series * (floats)(((words)rounded + 127) << 23));
}
