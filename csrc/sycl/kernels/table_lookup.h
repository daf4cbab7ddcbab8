// Looks up a block's 32 codes in a table of 16 bytes. A GPU has no byte shuffle, so this is
// bit-sliced: a word holds one bit of every code, and each bit of the entries is a Boolean function
// of four such words.
#pragma once

#include <utility>

#include "sycl/kernels/common.h"

namespace xpu_llm {

// In each group of N bits, bit j of word i and bit i of word j change places. Rotations put the
// diagonals in columns, so that the rest is a barrel shifter, with one instruction for each word
// and stage.
template <int N>
XPU_LLM_INLINE Pack<uint32_t, N> transposed_bits(const Pack<uint32_t, N>& words) {
  constexpr uint32_t kHasBit[] = {0xAAAAAAAA, 0xCCCCCCCC, 0xF0F0F0F0};
  const auto rotated = [](uint32_t word, uint32_t left) {
    return left % 32 ? sycl::rotate(word, left) : word;
  };
  Pack<uint32_t, N> now;
  XPU_LLM_UNROLL
  for (int i = 0; i < N; ++i) now.at[(N - i) % N] = rotated(words.at[i], i);
  XPU_LLM_UNROLL
  for (int stage = 0; 1 << stage < N; ++stage) {
    const auto before = now;
    XPU_LLM_UNROLL
    for (int i = 0; i < N; ++i)
      now.at[i] =
          sycl::bitselect(before.at[i], before.at[(N + i - (1 << stage)) % N], kHasBit[stage]);
  }
  XPU_LLM_UNROLL
  for (int i = 0; i < N; ++i) now.at[i] = rotated(now.at[i], 32 - i);
  return now;
}

// The function of the first Inputs words whose value for code c is bit c of Truth. The compiler
// shares the parts that several functions have in common.
template <uint32_t Truth, int Inputs>
XPU_LLM_INLINE uint32_t boolean_function(const Pack<uint32_t, 4>& bits) {
  if constexpr (Inputs == 0) {
    return Truth ? ~0u : 0u;
  } else {
    constexpr uint32_t kHalf = 1 << (Inputs - 1), kAll = (1 << kHalf) - 1;
    constexpr uint32_t kClear = Truth & kAll, kSet = Truth >> kHalf;
    const uint32_t clear = boolean_function<kClear, Inputs - 1>(bits);
    const uint32_t set = boolean_function<kSet, Inputs - 1>(bits), bit = bits.at[Inputs - 1];
    if constexpr (kClear == kSet) return clear;
    if constexpr (kClear == (kSet ^ kAll)) return clear ^ bit;
    if constexpr (kClear == 0 || kClear == kAll || kSet == 0 || kSet == kAll)
      return (clear & ~bit) | (set & bit);
    return sycl::bitselect(clear, set, bit);
  }
}

template <class Table>
constexpr uint32_t truth_table(int bit) {
  uint32_t truth = 0;
  for (int code = 0; code < 16; ++code) truth |= (Table::kEntries[code] >> bit & 1) << code;
  return truth;
}

template <class Table, int... Bit>
XPU_LLM_INLINE Pack<uint32_t, 8> bits_of_entries(const Pack<uint32_t, 4>& bits,
                                                 std::integer_sequence<int, Bit...>) {
  return {boolean_function<truth_table<Table>(Bit), 4>(bits)...};
}

// A trellis stores its indices nearly bit-sliced already.
template <int Bits>
XPU_LLM_INLINE Pack<uint32_t, 4> trellis_bits(const Pack<uint32_t, Bits>& words) {
  const auto in_place = [](uint32_t x) { return sycl::bitselect(x << 2, x >> 2, 0x33333333u); };
  const uint32_t path = words.at[0], parity = path << 1 ^ path >> 1;
  const uint32_t even = in_place(words.at[1]), odd = in_place(words.at[Bits - 1]);
  if constexpr (Bits == 2) return {path, parity, even, 0};
  return {path, parity, sycl::bitselect(even, odd << 1, 0xAAAAAAAAu),
          sycl::bitselect(even >> 1, odd, 0xAAAAAAAAu)};
}

// What Tile::quad gives for each quad of a block, from a word for each bit of its indices.
template <class Table>
XPU_LLM_INLINE void look_up_block(const Pack<uint32_t, 4>& bits, uint32_t (&quads)[8]) {
  const auto entries =
      transposed_bits(bits_of_entries<Table>(bits, std::make_integer_sequence<int, 8>()));
  // Quad q was nibble q % 2 of the bytes of word q / 2.
  XPU_LLM_UNROLL
  for (int q = 0; q < 8; ++q) quads[q] = entries.at[q % 2 * 4 + q / 2];
}

template <class Tile>
XPU_LLM_INLINE void unpack_block(const Pack<uint32_t, Tile::kWords>& words, uint32_t (&quads)[8]) {
  if constexpr (Tile::kIsTrellis) {
    look_up_block<typename Tile::Levels>(trellis_bits(words), quads);
  } else if constexpr (Tile::kIsTable) {
    look_up_block<typename Tile::Levels>(transposed_bits(words), quads);
  } else if constexpr (Tile::kIsGrid) {
    XPU_LLM_UNROLL
    for (int o = 0; o < 4; ++o) {
      const auto both =
          Tile::Levels::template octet<LaneReader>([&](int i) { return words.at[i]; }, o);
      quads[2 * o] = both.first;
      quads[2 * o + 1] = both.second;
    }
  } else {
    XPU_LLM_UNROLL
    for (int q = 0; q < 8; ++q)
      quads[q] = Tile::template quad<LaneReader>([&](int i) { return words.at[i]; }, q);
  }
}

}  // namespace xpu_llm
