// Operations across lanes, on 256-bit halves. Include it after Floats, low_half and high_half.
#pragma once

namespace xpu_llm {
namespace {

template <class Merge>
XPU_LLM_INLINE __m128 fold(__m256 a, Merge merge) {
  __m128 four = merge(_mm256_castps256_ps128(a), _mm256_extractf128_ps(a, 1));
  four = merge(four, _mm_movehl_ps(four, four));
  return merge(four, _mm_movehdup_ps(four));
}

XPU_LLM_INLINE __m256 add_halves(Floats a) { return _mm256_add_ps(low_half(a), high_half(a)); }

XPU_LLM_INLINE float sum_lanes(Floats a) {
  return _mm_cvtss_f32(fold(add_halves(a), [](__m128 x, __m128 y) { return _mm_add_ps(x, y); }));
}

XPU_LLM_INLINE float max_lane(Floats a) {
  return _mm_cvtss_f32(fold(_mm256_max_ps(low_half(a), high_half(a)),
                            [](__m128 x, __m128 y) { return _mm_max_ps(x, y); }));
}

XPU_LLM_INLINE float largest_magnitude(Floats a, Floats b) {
  const auto bits = [](__m256 x) {
    return _mm256_and_si256(_mm256_castps_si256(x), _mm256_set1_epi32(0x7FFFFFFF));
  };
  const __m256i eight = _mm256_max_epi32(_mm256_max_epi32(bits(low_half(a)), bits(high_half(a))),
                                         _mm256_max_epi32(bits(low_half(b)), bits(high_half(b))));
  return _mm_cvtss_f32(fold(_mm256_castsi256_ps(eight), [](__m128 x, __m128 y) {
    return _mm_castsi128_ps(_mm_max_epi32(_mm_castps_si128(x), _mm_castps_si128(y)));
  }));
}

// Both matrices have rows of 16 floats. Loading in halves saves the shuffles across lanes.
XPU_LLM_INLINE void transpose_8x4(float* to, const float* from) {
  __m256 rows[4];
  XPU_LLM_UNROLL
  for (int i = 0; i < 4; ++i) rows[i] = _mm256_loadu2_m128(from + 16 * (i + 4), from + 16 * i);
  const __m256 a = _mm256_unpacklo_ps(rows[0], rows[1]), b = _mm256_unpackhi_ps(rows[0], rows[1]);
  const __m256 c = _mm256_unpacklo_ps(rows[2], rows[3]), d = _mm256_unpackhi_ps(rows[2], rows[3]);
  _mm256_storeu_ps(to, _mm256_shuffle_ps(a, c, 0x44));
  _mm256_storeu_ps(to + 16, _mm256_shuffle_ps(a, c, 0xEE));
  _mm256_storeu_ps(to + 32, _mm256_shuffle_ps(b, d, 0x44));
  _mm256_storeu_ps(to + 48, _mm256_shuffle_ps(b, d, 0xEE));
}

XPU_LLM_INLINE void store_transposed(float* to, const Floats* vectors) {
  const float* from = reinterpret_cast<const float*>(vectors);
  for (int row = 0; row < 16; row += 8)
    for (int column = 0; column < 16; column += 4)
      transpose_8x4(to + 16 * column + row, from + 16 * row + column);
}

XPU_LLM_INLINE void store_hadamard(float* to, Floats a, Floats b) {
  const auto store_eight = [](float* at, __m256 x) {
    x = _mm256_fmadd_ps(x, _mm256_setr_ps(1, -1, 1, -1, 1, -1, 1, -1),
                        _mm256_shuffle_ps(x, x, 0xB1));
    x = _mm256_fmadd_ps(x, _mm256_setr_ps(1, 1, -1, -1, 1, 1, -1, -1),
                        _mm256_shuffle_ps(x, x, 0x4E));
    x = _mm256_fmadd_ps(x, _mm256_setr_ps(1, 1, 1, 1, -1, -1, -1, -1),
                        _mm256_permute2f128_ps(x, x, 1));
    _mm256_storeu_ps(at, x);
  };
  const auto store_sixteen = [&](float* at, Floats x) {
    store_eight(at, add_halves(x));
    store_eight(at + 8, _mm256_sub_ps(low_half(x), high_half(x)));
  };
  store_sixteen(to, a + b);
  store_sixteen(to + 16, a - b);
}

XPU_LLM_INLINE int32_t store_rounded(int8_t* to, Floats a, Floats b) {
  const __m256i a0 = _mm256_cvtps_epi32(low_half(a)), a1 = _mm256_cvtps_epi32(high_half(a));
  const __m256i b0 = _mm256_cvtps_epi32(low_half(b)), b1 = _mm256_cvtps_epi32(high_half(b));
  const __m256i bytes = _mm256_packs_epi16(_mm256_packs_epi32(a0, a1), _mm256_packs_epi32(b0, b1));
  const __m256i in_order =
      _mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(to), in_order);
  const __m256i sums =
      _mm256_madd_epi16(_mm256_maddubs_epi16(_mm256_set1_epi8(1), bytes), _mm256_set1_epi16(1));
  return _mm_cvtsi128_si32(_mm_castps_si128(fold(_mm256_castsi256_ps(sums), [](__m128 x, __m128 y) {
    return _mm_castsi128_ps(_mm_add_epi32(_mm_castps_si128(x), _mm_castps_si128(y)));
  })));
}

}  // namespace
}  // namespace xpu_llm
