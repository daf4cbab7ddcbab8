// Products of tiles of 8-bit floats with activations, which stay float32.
#pragma once

#include "cpu/kernels/float_products.h"
#include "cpu/kernels/stored_tiles.h"

namespace xpu_llm {
namespace {

// Calls body(i, codes) with every row's code for each input of the block, divided by kGain.
template <class Tile, class Body>
XPU_LLM_INLINE void for_each_input(StoredTile<Tile> tile, Body body) {
  alignas(64) typename Tile::Levels codes[kBlock * kLanes];
  XPU_LLM_UNROLL
  for (int q = 0; q < kBlock / 4; ++q) store_by_input(&codes[q * kWordRun].bits, tile.quad(q));
  for (int first = 0; first < kBlock; first += 4) {
    XPU_LLM_UNROLL
    for (int i = 0; i < 4; ++i) body(first, i, load(codes + (first + i) * kLanes));
  }
}

// sums[t] += (the first row of tiles) . x[t]. x is padded with zeros to whole blocks.
template <class Tile>
void add_fp8_products(StoredTiles<Tile> stored, int blocks, Matrix<const float> x, int tokens,
                      Matrix<float> sums) {
  const Floats gain = splat(kGain<typename Tile::Levels>);
  Prefetcher<true> prefetcher{stored.data, kWeightPrefetch, stored.kBytesForBlock};
  if (tokens == 1) {
    Floats total = load(sums.data);
    for (int b = 0; b < blocks; ++b) {
      prefetcher.step();
      // Four sums, so that no addition waits for the one before.
      Floats dots[4] = {};
      for_each_input(stored.at(0, b), [&](int first, int i, Floats codes) {
        dots[i] = mul_add(codes, splat(x.data[b * kBlock + first + i]), dots[i]);
      });
      const Floats dot = (dots[0] + dots[1]) + (dots[2] + dots[3]);
      total = mul_add(dot, stored.at(0, b).scales(0) * gain, total);
    }
    return store(sums.data, total);
  }
  alignas(64) float panel[kFloatPanelWidth * kLanes];
  for (int first_block = 0; first_block < blocks; first_block += kFloatPanelWidth / kBlock) {
    const int count = smaller(kFloatPanelWidth / kBlock, blocks - first_block);
    for (int b = 0; b < count; ++b) {
      prefetcher.step();
      const StoredTile<Tile> tile = stored.at(0, first_block + b);
      const Floats scales = tile.scales(0) * gain;
      for_each_input(tile, [&](int first, int i, Floats codes) {
        store(panel + (b * kBlock + first + i) * kLanes, codes * scales);
      });
    }
    add_panel_products(panel, count * kBlock, x.at(0, first_block * kBlock), tokens, sums);
  }
}

}  // namespace
}  // namespace xpu_llm
