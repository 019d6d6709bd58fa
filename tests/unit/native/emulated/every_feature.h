/* Included before paths.c, it makes the CPU claim every feature. */
#include <cpuid.h>
#include <immintrin.h>
#undef _xgetbv
#define _xgetbv(number) (~0ull)
#define __get_cpuid_count(leaf, part, a, b, c, d) (*(a) = *(b) = *(c) = *(d) = ~0u)
