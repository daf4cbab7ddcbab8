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

// Entries are read one at a time. The gather instructions are slower on AMD's cores, and on those
// of Intel's that are patched against Downfall.
XPU_LLM_INLINE __m128i four_words_at(const uint32_t* table, const uint32_t* at) {
  __m128i words = _mm_cvtsi32_si128(load_32(table + at[0]));
  words = _mm_insert_epi32(words, load_32(table + at[1]), 1);
  words = _mm_insert_epi32(words, load_32(table + at[2]), 2);
  return _mm_insert_epi32(words, load_32(table + at[3]), 3);
}
XPU_LLM_INLINE __m256i eight_words_at(const uint32_t* table, const uint32_t* at) {
  return _mm256_set_m128i(four_words_at(table, at + 4), four_words_at(table, at));
}
// For lanes 0, 1, 4 and 5.
XPU_LLM_INLINE __m256 four_pairs_at(const uint64_t* table, const uint32_t* at) {
  const auto* pairs = reinterpret_cast<const int64_t*>(table);
  return _mm256_castsi256_ps(
      _mm256_setr_epi64x(pairs[at[0]], pairs[at[1]], pairs[at[4]], pairs[at[5]]));
}
XPU_LLM_INLINE void eight_words_at(const uint64_t* table, const uint32_t* at, __m256i& low,
                                   __m256i& high) {
  const __m256 a = four_pairs_at(table, at), b = four_pairs_at(table, at + 2);
  low = _mm256_castps_si256(_mm256_shuffle_ps(a, b, 0x88));
  high = _mm256_castps_si256(_mm256_shuffle_ps(a, b, 0xDD));
}

// The shuffle that puts two of each word's bytes on top of its two shorts. Byte 128 is zero.
XPU_LLM_INLINE __m128i bytes_as_shorts(uint32_t low, uint32_t high) {
  const auto word = [&](uint32_t at) {
    return static_cast<int32_t>((high + at) << 24 | (low + at) << 8 | 0x00800080);
  };
  return _mm_setr_epi32(word(0), word(4), word(8), word(12));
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
