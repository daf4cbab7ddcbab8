// Float vectors as pairs of 256-bit registers. portable.h says what each operation does.
#pragma once

#include "cpu/isa/x86.h"

namespace xpu_llm {
namespace {

constexpr int kAccumulators = 6;
constexpr float kE4m3Gain = 256.0f;

struct Floats {
  __m256 low, high;
};
struct Ints {
  __m256i low, high;
};
struct Codes {
  __m256i low, high;
};

XPU_LLM_INLINE Floats splat(float value) { return {_mm256_set1_ps(value), _mm256_set1_ps(value)}; }
XPU_LLM_INLINE Floats load(const float* from) {
  return {_mm256_loadu_ps(from), _mm256_loadu_ps(from + 8)};
}
XPU_LLM_INLINE Floats load(const Half* from) {
  return {_mm256_cvtph_ps(load_128(from)), _mm256_cvtph_ps(load_128(from + 8))};
}
XPU_LLM_INLINE Floats load(const Bf16* from) {
  // One in-lane shuffle of a broadcast load, where widening and shifting would take two steps.
  const __m256i spread = _mm256_setr_epi32(0x0100FFFF, 0x0302FFFF, 0x0504FFFF, 0x0706FFFF,
                                           0x0908FFFF, 0x0B0AFFFF, 0x0D0CFFFF, 0x0F0EFFFF);
  const auto widen = [&](const Bf16* eight) {
    return _mm256_castsi256_ps(
        _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load_128(eight)), spread));
  };
  return {widen(from), widen(from + 8)};
}
XPU_LLM_INLINE Floats widen_halves(__m256i halves) {
  return {_mm256_cvtph_ps(_mm256_castsi256_si128(halves)),
          _mm256_cvtph_ps(_mm256_extracti128_si256(halves, 1))};
}
XPU_LLM_INLINE Floats load(const E4m3* from) { return widen_halves(e4m3_as_halves(from)); }
XPU_LLM_INLINE Floats load(const E5m2* from) { return widen_halves(e5m2_as_halves(from)); }
XPU_LLM_INLINE Floats load(const int8_t* from) {
  const auto widen = [](const int8_t* eight) {
    const __m128i bytes = _mm_loadl_epi64(reinterpret_cast<const __m128i*>(eight));
    return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(bytes));
  };
  return {widen(from), widen(from + 8)};
}
XPU_LLM_INLINE void store(float* to, Floats a) {
  _mm256_storeu_ps(to, a.low);
  _mm256_storeu_ps(to + 8, a.high);
}

XPU_LLM_INLINE Floats operator+(Floats a, Floats b) {
  return {_mm256_add_ps(a.low, b.low), _mm256_add_ps(a.high, b.high)};
}
XPU_LLM_INLINE Floats operator-(Floats a, Floats b) {
  return {_mm256_sub_ps(a.low, b.low), _mm256_sub_ps(a.high, b.high)};
}
XPU_LLM_INLINE Floats operator*(Floats a, Floats b) {
  return {_mm256_mul_ps(a.low, b.low), _mm256_mul_ps(a.high, b.high)};
}
XPU_LLM_INLINE Floats operator/(Floats a, Floats b) {
  return {_mm256_div_ps(a.low, b.low), _mm256_div_ps(a.high, b.high)};
}
XPU_LLM_INLINE Floats mul_add(Floats a, Floats b, Floats c) {
  return {_mm256_fmadd_ps(a.low, b.low, c.low), _mm256_fmadd_ps(a.high, b.high, c.high)};
}
XPU_LLM_INLINE Floats if_less(Floats a, Floats b, Floats then, Floats otherwise) {
  return {_mm256_blendv_ps(otherwise.low, then.low, _mm256_cmp_ps(a.low, b.low, _CMP_LT_OQ)),
          _mm256_blendv_ps(otherwise.high, then.high, _mm256_cmp_ps(a.high, b.high, _CMP_LT_OQ))};
}
XPU_LLM_INLINE Floats maximum(Floats a, Floats b) {
  return {_mm256_max_ps(a.low, b.low), _mm256_max_ps(a.high, b.high)};
}
XPU_LLM_INLINE Floats shift_into_exponent(Floats a) {
  return {_mm256_castsi256_ps(_mm256_slli_epi32(_mm256_castps_si256(a.low), 23)),
          _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_castps_si256(a.high), 23))};
}

XPU_LLM_INLINE __m256 low_half(Floats a) { return a.low; }
XPU_LLM_INLINE __m256 high_half(Floats a) { return a.high; }

XPU_LLM_INLINE __m256 sum_eight(const Floats* v) {
  const auto add_halves = [](Floats a) { return _mm256_add_ps(a.low, a.high); };
  const auto pair = [](__m256 a, __m256 b) {
    return _mm256_add_ps(_mm256_shuffle_ps(a, b, 0x88), _mm256_shuffle_ps(a, b, 0xDD));
  };
  const auto four = [&](const Floats* w) {
    return pair(pair(add_halves(w[0]), add_halves(w[1])), pair(add_halves(w[2]), add_halves(w[3])));
  };
  const __m256 a = four(v), b = four(v + 4);
  return _mm256_add_ps(_mm256_blend_ps(a, b, 0xF0), _mm256_permute2f128_ps(a, b, 0x21));
}

XPU_LLM_INLINE Floats sum_each(const Floats* vectors) {
  return {sum_eight(vectors), sum_eight(vectors + 8)};
}

XPU_LLM_INLINE Codes load_codes(const uint8_t* from) {
  return {load_256(from), load_256(from + 32)};
}
XPU_LLM_INLINE Codes operator>>(Codes a, int bits) {
  return {_mm256_srli_epi32(a.low, bits), _mm256_srli_epi32(a.high, bits)};
}
XPU_LLM_INLINE Codes operator<<(Codes a, int bits) {
  return {_mm256_slli_epi32(a.low, bits), _mm256_slli_epi32(a.high, bits)};
}
XPU_LLM_INLINE Codes operator&(Codes a, uint32_t mask) {
  const __m256i each = _mm256_set1_epi32(static_cast<int32_t>(mask));
  return {_mm256_and_si256(a.low, each), _mm256_and_si256(a.high, each)};
}
XPU_LLM_INLINE Codes operator|(Codes a, Codes b) {
  return {_mm256_or_si256(a.low, b.low), _mm256_or_si256(a.high, b.high)};
}
XPU_LLM_INLINE Codes operator^(Codes a, Codes b) {
  return {_mm256_xor_si256(a.low, b.low), _mm256_xor_si256(a.high, b.high)};
}
XPU_LLM_INLINE Codes splat_word(uint32_t word) {
  const __m256i each = _mm256_set1_epi32(static_cast<int32_t>(word));
  return {each, each};
}
XPU_LLM_INLINE Ints as_ints(Codes words) { return {words.low, words.high}; }
XPU_LLM_INLINE Floats as_floats(Codes words, int32_t plus) {
  const __m256i each = _mm256_set1_epi32(plus);
  return {_mm256_castsi256_ps(_mm256_add_epi32(words.low, each)),
          _mm256_castsi256_ps(_mm256_add_epi32(words.high, each))};
}
XPU_LLM_INLINE Codes load_shorts(const uint16_t* from) {
  return {_mm256_cvtepu16_epi32(load_128(from)), _mm256_cvtepu16_epi32(load_128(from + 8))};
}
XPU_LLM_INLINE void store_words(uint32_t (&to)[16], Codes words) {
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(to), words.low);
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(to + 8), words.high);
  XPU_LLM_IN_MEMORY(to);
}
XPU_LLM_INLINE Codes words_at(const uint32_t* table, Codes indices) {
  alignas(32) uint32_t at[16];
  store_words(at, indices);
  return {eight_words_at(table, at), eight_words_at(table, at + 8)};
}
XPU_LLM_INLINE void words_at(const uint64_t* table, Codes indices, Codes& low, Codes& high) {
  alignas(32) uint32_t at[16];
  store_words(at, indices);
  eight_words_at(table, at, low.low, high.low);
  eight_words_at(table, at + 8, low.high, high.high);
}
XPU_LLM_INLINE Codes signed_bytes(Codes bytes, Codes signs, int bit, int zero) {
  const auto half = [&](__m256i magnitudes, __m256i bits) {
    const __m256i never_zero =
        _mm256_or_si256(_mm256_slli_epi32(bits, 7 - bit), _mm256_set1_epi8(1));
    return _mm256_add_epi8(_mm256_sign_epi8(magnitudes, never_zero),
                           _mm256_set1_epi8(static_cast<char>(zero)));
  };
  return {half(bytes.low, signs.low), half(bytes.high, signs.high)};
}
XPU_LLM_INLINE Codes entries_at(const uint8_t* table, Codes codes) {
  const __m256i twice = _mm256_broadcastsi128_si256(load_128(table));
  return {_mm256_shuffle_epi8(twice, codes.low), _mm256_shuffle_epi8(twice, codes.high)};
}
XPU_LLM_INLINE void store_by_input(uint8_t* to, Codes codes) {
  // Inputs 0 and 2 of eight rows in the low 128 bits, and inputs 1 and 3 in the high ones.
  const auto eights = [](__m256i rows) {
    const __m256i fours =
        _mm256_shuffle_epi8(rows, _mm256_broadcastsi128_si256(byte_transposition()));
    return _mm256_permutevar8x32_epi32(fours, _mm256_setr_epi32(0, 4, 2, 6, 1, 5, 3, 7));
  };
  const __m256i low = eights(codes.low), high = eights(codes.high);
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(to), _mm256_unpacklo_epi64(low, high));
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(to + 32), _mm256_unpackhi_epi64(low, high));
}
XPU_LLM_INLINE Ints operator+(Ints a, Ints b) {
  return {_mm256_add_epi32(a.low, b.low), _mm256_add_epi32(a.high, b.high)};
}
// Each lane's two shorts, times those two steps.
XPU_LLM_INLINE Ints shorts_times_steps(Ints shorts, Codes steps, int low, int high) {
  const __m256i shuffle = _mm256_broadcastsi128_si256(bytes_as_shorts(low, high));
  return {_mm256_madd_epi16(shorts.low, _mm256_shuffle_epi8(steps.low, shuffle)),
          _mm256_madd_epi16(shorts.high, _mm256_shuffle_epi8(steps.high, shuffle))};
}
XPU_LLM_INLINE Ints steps_times_pair(Codes steps, int byte, const int16_t* two) {
  return shorts_times_steps(as_ints(splat_word(load_32(two))), steps, byte, byte + 1);
}
XPU_LLM_INLINE Floats to_floats(Ints sums, int32_t offset) {
  const __m256i shift = _mm256_set1_epi32(offset);
  return {_mm256_cvtepi32_ps(_mm256_add_epi32(sums.low, shift)),
          _mm256_cvtepi32_ps(_mm256_add_epi32(sums.high, shift))};
}

}  // namespace
}  // namespace xpu_llm

#include "cpu/isa/x86_across_lanes.h"
