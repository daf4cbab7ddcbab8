// Many tokens' products with two rows of decoded tiles on AMX. Only the integer dot products move
// there, so the results are those of scaled_products.h to the last bit.
#pragma once

#include "cpu/kernels/scaled_products.h"

namespace xpu_llm {
namespace {

// out[t] += panel . x[t]
template <class K>
XPU_LLM_NOINLINE void add_amx_products(K, Panel<typename K::DecodedTile> panel, int blocks,
                                       Matrix<const typename K::InputBlock> x, int tokens,
                                       Floats* __restrict out, Prefetcher<false>& prefetcher) {
  static_assert(kTilesAtOnce == 2);
  constexpr int kParts = K::kParts, kDepth = kBlock / kParts;
  const int steps = blocks * kParts, stride = static_cast<int>(x.stride * sizeof(*x.data));
  Ints dots[2][kTilesAtOnce][kAmxTokens];
  TileRegisters registers;
  finish_stores();
  for (int first = 0; first < tokens; first += kAmxTokens) {
    const int count = smaller(kAmxTokens, tokens - first);
    registers.shape(count, count, kDepth);
    // Steps take the two groups' registers in turns.
    const auto multiply = [&](int step) {
      const int b = step / kParts, at = step % kParts * kDepth;
      _tile_loadd(6, panel.at(0, b).quads + at / 4, 64);
      _tile_loadd(7, panel.at(1, b).quads + at / 4, 64);
      if (step % 2 == 0) {
        _tile_zero(0);
        _tile_zero(1);
        _tile_loadd(4, x.row(first)[b].codes + at, stride);
        _tile_dpbsud(0, 4, 6);
        _tile_dpbsud(1, 4, 7);
      } else {
        _tile_zero(2);
        _tile_zero(3);
        _tile_loadd(5, x.row(first)[b].codes + at, stride);
        _tile_dpbsud(2, 5, 6);
        _tile_dpbsud(3, 5, 7);
      }
    };
    const auto store_dots = [&](int step) {
      if (step % 2 == 0) {
        _tile_stored(0, dots[0][0], 64);
        _tile_stored(1, dots[0][1], 64);
      } else {
        _tile_stored(2, dots[1][0], 64);
        _tile_stored(3, dots[1][1], 64);
      }
    };
    const auto add_dots = [&](int step) {
      const int b = step / kParts, part = step % kParts;
      if (part == 0) prefetcher.step();
      for (int t = 0; t < count; ++t) {
        const auto& input = x.row(first + t)[b];
        XPU_LLM_UNROLL
        for (int r = 0; r < kTilesAtOnce; ++r)
          K::add_scaled(out[(first + t) * kTilesAtOnce + r],
                        dots[step % 2][r][t] + K::first_sums(input, part), panel.at(r, b),
                        panel.at(r, b).scales(part), input, part);
      }
    };
    // The three stages are a step apart, since each one's results are long in coming.
    for (int step = 0; step < steps + 2; ++step) {
      if (step < steps) multiply(step);
      if (step >= 1 && step <= steps) store_dots(step - 1);
      if (step >= 2) add_dots(step - 2);
    }
  }
}

}  // namespace
}  // namespace xpu_llm
