/* Stands in for the compiler's header, so that the AVX-512 kernels run on any CPU. SIMDe emulates the instructions. */
#pragma once
#define SIMDE_NO_NATIVE
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512/dpbf16.h>
#include <simde/x86/avx512/dpbusd.h>
#include <simde/x86/avx512/dpwssd.h>
#include <simde/x86/avx512/madd.h>
#include <simde/x86/avx512/max.h>
#include <simde/x86/avx512/min.h>
#include <simde/x86/f16c.h>

/* Debian's SIMDe misspells the first of these, and lacks the rest. */
#undef _mm512_madd_epi16
#define _mm512_madd_epi16 simde_mm512_madd_epi16
#undef _mm512_cvtph_ps
#undef _mm512_reduce_add_ps
#undef _mm512_reduce_max_epi32
#define __m512bh simde__m512bh

static inline simde__m512 _mm512_cvtph_ps(simde__m256i halves) {
    union { simde__m256i whole; simde__m128i parts[2]; } from = {halves};
    union { simde__m256 parts[2]; simde__m512 whole; } to = {
        {simde_mm256_cvtph_ps(from.parts[0]), simde_mm256_cvtph_ps(from.parts[1])}};
    return to.whole;
}

static inline float _mm512_reduce_add_ps(simde__m512 vector) {
    float sum = 0;
    for (int lane = 0; lane < 16; lane++) sum += simde__m512_to_private(vector).f32[lane];
    return sum;
}

static inline int _mm512_reduce_max_epi32(simde__m512i vector) {
    simde__m512i_private lanes = simde__m512i_to_private(vector);
    int largest = lanes.i32[0];
    for (int lane = 1; lane < 16; lane++) largest = lanes.i32[lane] > largest ? lanes.i32[lane] : largest;
    return largest;
}
