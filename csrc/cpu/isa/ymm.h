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
XPU_LLM_INLINE Floats load(const E4m3* from) {
  const __m256i halves = e4m3_as_halves(from);
  return {_mm256_cvtph_ps(_mm256_castsi256_si128(halves)),
          _mm256_cvtph_ps(_mm256_extracti128_si256(halves, 1))};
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
XPU_LLM_INLINE Codes low_nibbles(Codes codes) {
  const __m256i mask = _mm256_set1_epi8(15);
  return {_mm256_and_si256(codes.low, mask), _mm256_and_si256(codes.high, mask)};
}
XPU_LLM_INLINE Codes high_nibbles(Codes codes) {
  return low_nibbles({_mm256_srli_epi16(codes.low, 4), _mm256_srli_epi16(codes.high, 4)});
}
XPU_LLM_INLINE Floats to_floats(Ints sums, int32_t offset) {
  const __m256i shift = _mm256_set1_epi32(offset);
  return {_mm256_cvtepi32_ps(_mm256_add_epi32(sums.low, shift)),
          _mm256_cvtepi32_ps(_mm256_add_epi32(sums.high, shift))};
}

}  // namespace
}  // namespace xpu_llm

#include "cpu/isa/x86_across_lanes.h"
