// Lets the AVX-512 kernels run with AVX2 alone. SIMDe has most of their instructions, and AMX is
// modelled here after Intel's manual, with its faults.
#pragma once

#include <immintrin.h>

#include <cstdint>
#include <cstdlib>
#include <cstring>

#define SIMDE_NO_INLINE
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>

#include "emulated_counts.h"

namespace emulated {

// What SIMDe lacks.
template <class To, class From, class Out, class In>
[[gnu::noinline]] Out converted(In in) {
  From from[16];
  To to[16];
  static_assert(sizeof from == sizeof in && sizeof to == sizeof(Out));
  std::memcpy(from, &in, sizeof in);
  for (int i = 0; i < 16; ++i) to[i] = static_cast<To>(from[i]);
  return __builtin_bit_cast(Out, to);
}

template <class Part, class Whole>
Part part_of(const Whole& whole, int index) {
  Part part;
  std::memcpy(&part, reinterpret_cast<const char*>(&whole) + index * sizeof part, sizeof part);
  return part;
}

[[gnu::noinline]] inline __m512 from_halves(__m256i halves) {
  const __m256 both[] = {_mm256_cvtph_ps(part_of<__m128i>(halves, 0)),
                         _mm256_cvtph_ps(part_of<__m128i>(halves, 1))};
  return __builtin_bit_cast(__m512, both);
}

[[gnu::noinline]] inline __m512 shuffled_quarters(__m512 a, __m512 b, int choice) {
  __m128 quarters[4];
  for (int i = 0; i < 4; ++i) quarters[i] = part_of<__m128>(i < 2 ? a : b, choice >> 2 * i & 3);
  return __builtin_bit_cast(__m512, quarters);
}

[[gnu::noinline]] inline __m512bh narrowed(__m512 high, __m512 low) {
  uint16_t out[32];
  for (int i = 0; i < 32; ++i) {
    const uint32_t bits = part_of<uint32_t>(i < 16 ? low : high, i % 16);
    const bool is_nan = (bits & 0x7FFFFFFF) > 0x7F800000;
    out[i] = is_nan ? bits >> 16 | 0x40 : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16;
  }
  return __builtin_bit_cast(__m512bh, out);
}

struct Configuration {
  uint8_t palette, start_row, reserved[14];
  uint16_t row_bytes[16];
  uint8_t rows[16];
};
inline thread_local Configuration shapes;
inline thread_local uint8_t tiles[8][16][64];

inline void require(bool condition) {
  if (!condition) std::abort();
}

inline void configure(const void* from) {
  std::memcpy(&shapes, from, sizeof shapes);
  require(shapes.palette == 1 && shapes.start_row == 0);
  for (uint8_t byte : shapes.reserved) require(byte == 0);
  for (int i = 0; i < 16; ++i) {
    require(shapes.rows[i] <= (i < 8 ? 16 : 0) && shapes.row_bytes[i] <= 64);
    require((shapes.rows[i] == 0) == (shapes.row_bytes[i] == 0));
  }
  std::memset(tiles, 0, sizeof tiles);
}

inline int rows_of(int tile) {
  require(shapes.rows[tile] > 0 && shapes.row_bytes[tile] % 4 == 0);
  return shapes.rows[tile];
}

inline void zero(int tile) { std::memset(tiles[tile], 0, rows_of(tile) * 64); }

inline void load(int tile, const void* from, int64_t stride) {
  for (int r = 0; r < rows_of(tile); ++r)
    std::memcpy(tiles[tile][r], static_cast<const char*>(from) + r * stride,
                shapes.row_bytes[tile]);
}

inline void store(int tile, void* to, int64_t stride) {
  for (int r = 0; r < rows_of(tile); ++r)
    std::memcpy(static_cast<char*>(to) + r * stride, tiles[tile][r], shapes.row_bytes[tile]);
}

inline float widened(const uint8_t* pair) {
  return __builtin_bit_cast(float, uint32_t{pair[0]} << 16 | uint32_t{pair[1]} << 24);
}
inline float dot(float, const uint8_t* a, const uint8_t* b) {
  return widened(a) * widened(b) + widened(a + 2) * widened(b + 2);
}
inline int32_t dot(int32_t, const uint8_t* a, const uint8_t* b) {
  int32_t sum = 0;
  for (int i = 0; i < 4; ++i) sum += static_cast<int8_t>(a[i]) * b[i];
  return sum;
}

template <class Sum>
void multiply(int c, int a, int b, int counter) {
  ++products[counter];
  require(rows_of(c) == rows_of(a) && shapes.row_bytes[a] == 4 * rows_of(b));
  require(shapes.row_bytes[c] == shapes.row_bytes[b] && a != b && a != c && b != c);
  for (int m = 0; m < rows_of(c); ++m) {
    for (int n = 0; n < shapes.row_bytes[c]; n += 4) {
      Sum sum;
      std::memcpy(&sum, tiles[c][m] + n, 4);
      for (int k = 0; k < rows_of(b); ++k) sum += dot(sum, tiles[a][m] + 4 * k, tiles[b][k] + n);
      std::memcpy(tiles[c][m] + n, &sum, 4);
    }
  }
}

}  // namespace emulated

#undef _mm512_dpbf16_ps
#undef _mm512_madd_epi16
#undef _mm512_extractf32x8_ps
#undef _mm512_shuffle_f32x4
#define _mm512_dpbf16_ps(c, a, b) (++emulated::products[2], simde_mm512_dpbf16_ps(c, a, b))
// SIMDe 0.7 gives this name the wrong parameters.
#define _mm512_madd_epi16 simde_mm512_madd_epi16
#define _mm512_extractf32x8_ps emulated::part_of<__m256>
#define _mm512_shuffle_f32x4 emulated::shuffled_quarters
#define _mm512_cvtepi32_ps emulated::converted<float, int32_t, __m512>
#define _mm512_cvtepi8_epi32 emulated::converted<int32_t, int8_t, __m512i>
#define _mm512_cvtepu8_epi32 emulated::converted<int32_t, uint8_t, __m512i>
#define _mm512_cvtepu16_epi32 emulated::converted<int32_t, uint16_t, __m512i>
#define _mm512_cvtph_ps emulated::from_halves
#define _mm512_cvtne2ps_pbh emulated::narrowed

#undef _tile_loadd
#undef _tile_stored
#undef _tile_zero
#undef _tile_dpbsud
#undef _tile_dpbf16ps
#define _tile_loadconfig emulated::configure
#define _tile_release() (emulated::shapes = {})
#define _tile_loadd emulated::load
#define _tile_stored emulated::store
#define _tile_zero emulated::zero
#define _tile_dpbsud(c, a, b) emulated::multiply<int32_t>(c, a, b, 0)
#define _tile_dpbf16ps(c, a, b) emulated::multiply<float>(c, a, b, 1)
