// One token's products with Q2_K, Q3_K or a rotated format. Their codes are so cheap that scaling
// each block as floats would take much of the time. So steps multiply as integers, and a
// super-block's scales once.
#pragma once

#include "cpu/kernels/rounded_input.h"
#include "cpu/kernels/stored_tiles.h"

namespace xpu_llm {
namespace {

// For the first `pairs` pairs of blocks of a row of tiles. A word of the header has a pair's steps.
template <class Tile>
XPU_LLM_NOINLINE void add_stepped_products(const uint8_t* tiles, int pairs,
                                           const InputBlockOf<Tile>* x, Floats& out,
                                           Prefetcher<true>& shared_prefetcher) {
  constexpr int kPairs = Tile::kSpan / 2, kStepsAt = Tile::kHeaderBytes - kPairs * kWordRun;
  Prefetcher<true> prefetcher = shared_prefetcher;
  Floats total = splat(0);
  for (; pairs > 0; pairs -= kPairs) {
    const TileReader header{tiles};
    tiles += Tile::kHeaderBytes;
    Floats products = splat(0), minimums = splat(0);
    for (int pair = 0; pair < smaller(kPairs, pairs); ++pair) {
      const Codes stored = header.word(kStepsAt + pair * kWordRun);
      const Codes steps =
          Tile::kHasMinimum ? stored & 0x0F0F0F0Fu : stored ^ splat_word(0x80808080u);
      XPU_LLM_UNROLL
      for (int b = 0; b < 2; ++b, ++x, tiles += Tile::kBlockBytes) {
        prefetcher.step();
        const StoredTile<Tile> tile{{header, {tiles}, 0}};
        NibbleSums sums[2] = {};
        XPU_LLM_UNROLL
        for (int q = 0; q < kBlock / 4; ++q)
          add_nibble_products(sums[q / 4], tile.quad(q), x->codes + 4 * q);
        Ints dot = times_step(sums[0], steps, 2 * b) + times_step(sums[1], steps, 2 * b + 1);
        if constexpr (Tile::kHasMinimum) {
          const Ints lows = steps_times_pair((stored >> 4) & 0x0F0F0F0Fu, 2 * b, x->short_terms);
          minimums = mul_add(to_floats(lows, 0), splat(x->scale), minimums);
        } else {
          dot = dot + steps_times_pair(steps, 2 * b, x->short_terms);
        }
        products = mul_add(to_floats(dot, 0), splat(x->scale), products);
      }
    }
    total = mul_add(products, header.half(0), total);
    if constexpr (Tile::kHasMinimum) total = mul_add(minimums, header.half(kHalfRun), total);
  }
  out = mul_add(total, splat(1.0f / 256), out);
  shared_prefetcher = prefetcher;
}

// For the first `fours` runs of four blocks, which are each half a super-block.
template <class Tile>
XPU_LLM_NOINLINE void add_rotated_products(const uint8_t* tiles, int fours,
                                           const InputBlockOf<Tile>* x, Floats& out,
                                           Prefetcher<true>& shared_prefetcher) {
  using Sums = std::conditional_t<kWraps<Tile>, NibbleSums, void>;
  Prefetcher<true> prefetcher = shared_prefetcher;
  Floats total = splat(0);
  for (; fours > 0; fours -= 2) {
    const TileReader header{tiles};
    tiles += Tile::kHeaderBytes;
    Floats products = splat(0);
    for (int half = 0; half < smaller(2, fours); ++half) {
      const Codes stored = Tile::kIsTrellis
                               ? header.word(kHalfRun) >> 16 * half
                               : header.word(kHalfRun + half * kWordRun) ^ splat_word(0x80808080u);
      // The first and third blocks' nibbles in the low bytes, and the others' in the high ones.
      const Codes steps =
          Tile::kIsTrellis
              ? ((stored << 1) & 0x1E1Eu) | ((stored << 13) & 0x1E1E0000u) | splat_word(0x01010101u)
              : stored;
      XPU_LLM_UNROLL
      for (int b = 0; b < 4; ++b, ++x, tiles += Tile::kBlockBytes) {
        prefetcher.step();
        const StoredTile<Tile> tile{{header, {tiles}, 0}};
        Sums sums = __builtin_bit_cast(Sums, splat_word(static_cast<uint32_t>(x->offsets[0])));
        XPU_LLM_UNROLL
        for (int q = 0; q < kBlock / 4; ++q)
          add_nibble_products(sums, tile.quad(q), x->codes + 4 * q);
        const Ints dot = times_step(sums, steps, Tile::kIsTrellis ? b / 2 + b % 2 * 2 : b);
        products = mul_add(to_floats(dot, 0), splat(x->scale), products);
      }
    }
    total = mul_add(products, header.half(0), total);
  }
  out = mul_add(total, splat(1.0f / 256), out);
  shared_prefetcher = prefetcher;
}

}  // namespace
}  // namespace xpu_llm
