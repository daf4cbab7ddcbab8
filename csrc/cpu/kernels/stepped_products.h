// One token's products with Q2_K or Q3_K. Their codes are so cheap that scaling each half block as
// floats would take half of the time. So steps multiply as integers, and a super-block's scales
// once.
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

}  // namespace
}  // namespace xpu_llm
