// Loads that every x86 instruction set uses.
#pragma once

// GCC 12 warns about the undefined vectors in its own AVX-512 header.
#if defined(__GNUC__) && !defined(__clang__)
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#include <immintrin.h>
#pragma GCC diagnostic pop
#else
#include <immintrin.h>
#endif

#include <cstring>

#include "compiler.h"
#include "scalars.h"

namespace xpu_llm {
namespace {

XPU_LLM_INLINE __m128i load_128(const void* from) {
  return _mm_loadu_si128(static_cast<const __m128i*>(from));
}
XPU_LLM_INLINE __m256i load_256(const void* from) {
  return _mm256_loadu_si256(static_cast<const __m256i*>(from));
}
XPU_LLM_INLINE int32_t load_32(const void* from) {
  int32_t value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

// E4M3's bits, put in a half's fields, are the value divided by 256, subnormals included.
XPU_LLM_INLINE __m256i e4m3_as_halves(const E4m3* from) {
  const __m256i shifted = _mm256_slli_epi16(_mm256_cvtepi8_epi16(load_128(from)), 7);
  return _mm256_and_si256(shifted, _mm256_set1_epi16(static_cast<int16_t>(0xBF80)));
}
// E5M2 is a half's high byte.
XPU_LLM_INLINE __m256i e5m2_as_halves(const E5m2* from) {
  return _mm256_slli_epi16(_mm256_cvtepu8_epi16(load_128(from)), 8);
}

// The shuffle that transposes 16 bytes as a 4 by 4 matrix.
XPU_LLM_INLINE __m128i byte_transposition() {
  return _mm_setr_epi32(0x0C080400, 0x0D090501, 0x0E0A0602, 0x0F0B0703);
}

}  // namespace
}  // namespace xpu_llm
