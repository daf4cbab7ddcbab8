// Lets the AVX-VNNI kernels run with AVX2 alone: their one other instruction comes from SIMDe.
#pragma once

#include <immintrin.h>
#include <simde/x86/avx512/dpbusd.h>

#undef _mm256_dpbusd_avx_epi32
#define _mm256_dpbusd_avx_epi32 simde_mm256_dpbusd_epi32
