// Vectors as single 512-bit registers. portable.h says what each operation does.
#pragma once

#include "cpu/isa/x86.h"

namespace xpu_llm {
namespace {

constexpr int kAccumulators = 12;
constexpr float kE4m3Gain = 256.0f;

struct Floats {
  __m512 all;
};
struct Ints {
  __m512i all;
};
struct Codes {
  __m512i all;
};

XPU_LLM_INLINE Floats splat(float value) { return {_mm512_set1_ps(value)}; }
XPU_LLM_INLINE Floats load(const float* from) { return {_mm512_loadu_ps(from)}; }
XPU_LLM_INLINE Floats load(const Half* from) { return {_mm512_cvtph_ps(load_256(from))}; }
XPU_LLM_INLINE Floats load(const Bf16* from) {
  return {_mm512_castsi512_ps(_mm512_slli_epi32(_mm512_cvtepu16_epi32(load_256(from)), 16))};
}
XPU_LLM_INLINE Floats load(const E4m3* from) { return {_mm512_cvtph_ps(e4m3_as_halves(from))}; }
XPU_LLM_INLINE Floats load(const E5m2* from) { return {_mm512_cvtph_ps(e5m2_as_halves(from))}; }
XPU_LLM_INLINE Floats load(const int8_t* from) {
  return {_mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(load_128(from)))};
}
XPU_LLM_INLINE void store(float* to, Floats a) { _mm512_storeu_ps(to, a.all); }

XPU_LLM_INLINE Floats operator+(Floats a, Floats b) { return {_mm512_add_ps(a.all, b.all)}; }
XPU_LLM_INLINE Floats operator-(Floats a, Floats b) { return {_mm512_sub_ps(a.all, b.all)}; }
XPU_LLM_INLINE Floats operator*(Floats a, Floats b) { return {_mm512_mul_ps(a.all, b.all)}; }
XPU_LLM_INLINE Floats operator/(Floats a, Floats b) { return {_mm512_div_ps(a.all, b.all)}; }
XPU_LLM_INLINE Floats mul_add(Floats a, Floats b, Floats c) {
  return {_mm512_fmadd_ps(a.all, b.all, c.all)};
}
XPU_LLM_INLINE Floats if_less(Floats a, Floats b, Floats then, Floats otherwise) {
  const __mmask16 less = _mm512_cmp_ps_mask(a.all, b.all, _CMP_LT_OQ);
  return {_mm512_mask_blend_ps(less, otherwise.all, then.all)};
}
XPU_LLM_INLINE Floats maximum(Floats a, Floats b) { return {_mm512_max_ps(a.all, b.all)}; }
XPU_LLM_INLINE Floats shift_into_exponent(Floats a) {
  return {_mm512_castsi512_ps(_mm512_slli_epi32(_mm512_castps_si512(a.all), 23))};
}

XPU_LLM_INLINE __m256 low_half(Floats a) { return _mm512_castps512_ps256(a.all); }
XPU_LLM_INLINE __m256 high_half(Floats a) { return _mm512_extractf32x8_ps(a.all, 1); }

XPU_LLM_INLINE Floats sum_each(const Floats* v) {
  const auto pair = [](__m512 a, __m512 b) {
    return _mm512_add_ps(_mm512_shuffle_ps(a, b, 0x88), _mm512_shuffle_ps(a, b, 0xDD));
  };
  const auto four = [&](int i) {
    return pair(pair(v[i].all, v[i + 1].all), pair(v[i + 2].all, v[i + 3].all));
  };
  const auto quarters = [](__m512 a, __m512 b) {
    return _mm512_add_ps(_mm512_shuffle_f32x4(a, b, 0x88), _mm512_shuffle_f32x4(a, b, 0xDD));
  };
  return {quarters(quarters(four(0), four(4)), quarters(four(8), four(12)))};
}

XPU_LLM_INLINE Codes load_codes(const uint8_t* from) { return {_mm512_loadu_si512(from)}; }
XPU_LLM_INLINE Codes operator>>(Codes a, int bits) { return {_mm512_srli_epi32(a.all, bits)}; }
XPU_LLM_INLINE Codes operator<<(Codes a, int bits) { return {_mm512_slli_epi32(a.all, bits)}; }
XPU_LLM_INLINE Codes operator&(Codes a, uint32_t mask) {
  return {_mm512_and_si512(a.all, _mm512_set1_epi32(static_cast<int32_t>(mask)))};
}
XPU_LLM_INLINE Codes operator|(Codes a, Codes b) { return {_mm512_or_si512(a.all, b.all)}; }
XPU_LLM_INLINE Codes operator^(Codes a, Codes b) { return {_mm512_xor_si512(a.all, b.all)}; }
XPU_LLM_INLINE Codes splat_word(uint32_t word) {
  return {_mm512_set1_epi32(static_cast<int32_t>(word))};
}
XPU_LLM_INLINE Ints as_ints(Codes words) { return {words.all}; }
XPU_LLM_INLINE Floats as_floats(Codes words, int32_t plus) {
  return {_mm512_castsi512_ps(_mm512_add_epi32(words.all, _mm512_set1_epi32(plus)))};
}
XPU_LLM_INLINE Codes load_shorts(const uint16_t* from) {
  return {_mm512_cvtepu16_epi32(load_256(from))};
}
XPU_LLM_INLINE Codes joined(__m256i low, __m256i high) {
  return {_mm512_inserti64x4(_mm512_castsi256_si512(low), high, 1)};
}
XPU_LLM_INLINE void store_words(uint32_t (&to)[16], Codes words) {
  _mm512_storeu_si512(to, words.all);
  XPU_LLM_IN_MEMORY(to);
}
XPU_LLM_INLINE Codes words_at(const uint32_t* table, Codes indices) {
  alignas(64) uint32_t at[16];
  store_words(at, indices);
  return joined(eight_words_at(table, at), eight_words_at(table, at + 8));
}
XPU_LLM_INLINE void words_at(const uint64_t* table, Codes indices, Codes& low, Codes& high) {
  alignas(64) uint32_t at[16];
  store_words(at, indices);
  __m256i lows[2], highs[2];
  eight_words_at(table, at, lows[0], highs[0]);
  eight_words_at(table, at + 8, lows[1], highs[1]);
  low = joined(lows[0], lows[1]);
  high = joined(highs[0], highs[1]);
}
XPU_LLM_INLINE Codes signed_bytes(Codes bytes, Codes signs, int bit, int zero) {
  const __m512i zeros = _mm512_set1_epi8(static_cast<char>(zero));
  const __mmask64 negative =
      _mm512_test_epi8_mask(signs.all, _mm512_set1_epi8(static_cast<char>(1 << bit)));
  return {_mm512_mask_sub_epi8(_mm512_add_epi8(zeros, bytes.all), negative, zeros, bytes.all)};
}
XPU_LLM_INLINE Codes entries_at(const uint8_t* table, Codes codes) {
  return {_mm512_shuffle_epi8(_mm512_broadcast_i32x4(load_128(table)), codes.all)};
}
XPU_LLM_INLINE void store_by_input(uint8_t* to, Codes codes) {
  const __m512i fours =
      _mm512_shuffle_epi8(codes.all, _mm512_broadcast_i32x4(byte_transposition()));
  _mm512_storeu_si512(to,
                      _mm512_permutexvar_epi32(_mm512_cvtepu8_epi32(byte_transposition()), fours));
}
XPU_LLM_INLINE Ints operator+(Ints a, Ints b) { return {_mm512_add_epi32(a.all, b.all)}; }
// Each lane's two shorts, times those two steps.
XPU_LLM_INLINE Ints shorts_times_steps(Ints shorts, Codes steps, int low, int high) {
  const __m512i shuffle = _mm512_broadcast_i32x4(bytes_as_shorts(low, high));
  return {_mm512_madd_epi16(shorts.all, _mm512_shuffle_epi8(steps.all, shuffle))};
}
XPU_LLM_INLINE Ints steps_times_pair(Codes steps, int byte, const int16_t* two) {
  return shorts_times_steps(as_ints(splat_word(load_32(two))), steps, byte, byte + 1);
}
XPU_LLM_INLINE Floats to_floats(Ints sums, int32_t offset) {
  return {_mm512_cvtepi32_ps(_mm512_add_epi32(sums.all, _mm512_set1_epi32(offset)))};
}

}  // namespace
}  // namespace xpu_llm

#include "cpu/isa/x86_across_lanes.h"
