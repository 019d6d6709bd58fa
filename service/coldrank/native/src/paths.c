/* The paths, each an instruction set and a precision, and which of them this CPU can run. */
#include "model.h"

enum { AVX2 = 1, AVX512 = 2, VNNI = 4, BF16 = 8, DOT_PRODUCT = 16 };

extern step_kernel steps_portable, steps_avx2, steps_avx512, steps_neon;
extern const dense_kernel portable_fp32, avx2_fp32, avx2_int16, avx2_int8, avx512_fp32, avx512_int16, avx512_bf16;
extern const dense_kernel avx512vnni_int16, avx512vnni_int8, neon_fp32, neon_int8;

/* Fastest first. The order is fixed and not measured, so that every worker of a server makes the same choice.
 * VNNI's int16 does as many products per instruction as bf16 and is the more exact, so it comes first. */
static const path paths[] = {
#if defined(__x86_64__)
    {"avx512vnni-int8", AVX512 | VNNI, steps_avx512, &avx512vnni_int8, &avx512_fp32},
    {"avx512vnni-int16", AVX512 | VNNI, steps_avx512, &avx512vnni_int16, &avx512_fp32},
    {"avx512-bf16", AVX512 | BF16, steps_avx512, &avx512_bf16, &avx512_fp32},
    {"avx512-int16", AVX512, steps_avx512, &avx512_int16, &avx512_fp32},
    {"avx512-fp32", AVX512, steps_avx512, &avx512_fp32, &avx512_fp32},
    {"avx2-int8", AVX2, steps_avx2, &avx2_int8, &avx2_fp32},
    {"avx2-int16", AVX2, steps_avx2, &avx2_int16, &avx2_fp32},
    {"avx2-fp32", AVX2, steps_avx2, &avx2_fp32, &avx2_fp32},
#elif defined(__aarch64__)
    {"neon-int8", DOT_PRODUCT, steps_neon, &neon_int8, &neon_fp32},
    {"neon-fp32", 0, steps_neon, &neon_fp32, &neon_fp32},
#endif
    {"portable-fp32", 0, steps_portable, &portable_fp32, &portable_fp32},
};

#if defined(__x86_64__)
#include <cpuid.h>
#include <immintrin.h>

static bool all_of(unsigned long long bits, unsigned long long wanted) { return (bits & wanted) == wanted; }

/* An instruction set counts only if the operating system also saves its registers. */
__attribute__((target("xsave"))) static unsigned features(void) {
    unsigned a, b, c, d, found = 0;
    if (!__get_cpuid(1, &a, &b, &c, &d) || !all_of(c, bit_OSXSAVE | bit_AVX | bit_FMA | bit_F16C)) return 0;
    unsigned long long saved = _xgetbv(0);
    if (!__get_cpuid_count(7, 0, &a, &b, &c, &d) || !all_of(b, bit_AVX2) || !all_of(saved, 0x06)) return 0;
    if (!all_of(b, bit_AVX512F | bit_AVX512DQ | bit_AVX512BW | bit_AVX512VL) || !all_of(saved, 0xe6)) return AVX2;
    if (c & bit_AVX512VNNI) found |= VNNI;
    if (a >= 1 && __get_cpuid_count(7, 1, &a, &b, &c, &d) && (a & bit_AVX512BF16)) found |= BF16;
    return found | AVX2 | AVX512;
}
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
static unsigned features(void) { return getauxval(AT_HWCAP) & HWCAP_ASIMDDP ? DOT_PRODUCT : 0; }
#elif defined(__aarch64__) && defined(__APPLE__)
static unsigned features(void) { return DOT_PRODUCT; }
#else
static unsigned features(void) { return 0; }
#endif

static const path *usable_path(int number) {
    unsigned has = features();
    for (size_t at = 0; at < sizeof paths / sizeof *paths; at++)
        if (!(paths[at].needs & ~has) && number-- == 0) return &paths[at];
    return NULL;
}

const char *cr_path(int32_t number) {
    const path *found = number < 0 ? NULL : usable_path(number);
    return found ? found->name : NULL;
}

const path *find_path(const char *name) {
    const path *found;
    for (int number = 0; (found = usable_path(number)); number++)
        if (!strcmp(found->name, name)) break;
    return found;
}
