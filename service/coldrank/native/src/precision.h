/* The arithmetic of the precision that dense.c is being compiled for. The build defines PRECISION_<name>.
 *
 * GROUP inputs share a 32-bit word. `multiply_add` multiplies words of inputs by words of weights, and adds each
 * word's products to one sum. With INTEGERS, an input is scaled to at most `largest_input` and then shifted by
 * `input_offset`.
 */
#pragma once
#include <stdbool.h>

#include "simd.h"

#if defined(PRECISION_fp32)
#define GROUP 1
#define INTEGERS 0
typedef floats sums;
INLINE sums multiply_add(sums sum, words x, words w) { return sum + (floats)x * (floats)w; }

#elif defined(PRECISION_bf16)
#define GROUP 2
#define INTEGERS 0
typedef floats sums;
INLINE sums multiply_add(sums sum, words x, words w) {
    return (sums)_mm512_dpbf16_ps((__m512)sum, (__m512bh)x, (__m512bh)w);
}

#elif defined(PRECISION_int16)
#define GROUP 2
#define INTEGERS 1
typedef ints sums;
INLINE int largest_input(bool nonnegative) { return (void)nonnegative, 4095; }
INLINE int input_offset(bool nonnegative) { return (void)nonnegative, 0; }
INLINE sums multiply_add(sums sum, words x, words w) {
#if defined(WITH_VNNI)
    return (sums)_mm512_dpwssd_epi32((__m512i)sum, (__m512i)x, (__m512i)w);
#elif defined(ISA_avx512)
    return (sums)((words)sum + (words)_mm512_madd_epi16((__m512i)x, (__m512i)w));
#else
    return (sums)((words)sum + (words)_mm256_madd_epi16((__m256i)x, (__m256i)w));
#endif
}
#if defined(ISA_avx2)
/* Only half of these CPUs' vector units multiply, and all of them add. Winograd's inner product (1968) trades half of
 * the multiplications for additions: x0 w0 + x1 w1 = (x0 + w1)(x1 + w0) - x0 x1 - w0 w1, where the last two terms are
 * summed once per row and once per column. Sums may wrap around on the way, and still end exact. */
#define WINOGRAD
#undef BLOCK_ROWS
#define BLOCK_ROWS 4 /* it needs more registers per row */
INLINE words add_halves(words a, words b) { return (words)_mm256_add_epi16((__m256i)a, (__m256i)b); }

/* The sum of x0 x1 over the neighbouring words of a row. */
INLINE uint32_t products_of_neighbours(const uint32_t *row, int depth) {
    sums sum = {0};
    for (int at = 0; at < depth; at += LANES) {
        words x = (words)load(row + at);
        sum = multiply_add(sum, x, (words)_mm256_srli_epi64((__m256i)x, 32));
    }
    return (uint32_t)sum[0] + (uint32_t)sum[2] + (uint32_t)sum[4] + (uint32_t)sum[6];
}
#endif

#elif defined(PRECISION_int8)
#define GROUP 4
#define INTEGERS 1
typedef ints sums;
INLINE int largest_input(bool nonnegative) { return nonnegative ? 255 : 127; }
#if defined(ISA_neon) /* which takes signed inputs, where x86 takes unsigned ones */
INLINE int input_offset(bool nonnegative) { return nonnegative ? -128 : 0; }
INLINE sums multiply_add(sums sum, words x, words w) {
    return (sums)vdotq_s32((int32x4_t)sum, (int8x16_t)w, (int8x16_t)x);
}
#else
INLINE int input_offset(bool nonnegative) { return nonnegative ? 0 : 128; }
INLINE sums multiply_add(sums sum, words x, words w) {
#if defined(WITH_VNNI)
    return (sums)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)x, (__m512i)w);
#else
#undef BLOCK_ROWS
#define BLOCK_ROWS 4 /* it needs more registers per row */
#define PAIRS_SATURATE /* two products are added in 16 bits, so the sum of their two weights has to fit in 8 */
    return sum + (sums)_mm256_madd_epi16(_mm256_maddubs_epi16((__m256i)x, (__m256i)w), _mm256_set1_epi16(1));
#endif
}
#endif
#endif
