// Products of tiles of 8-bit floats with activations, which stay float32.
#pragma once

#include "cpu/kernels/float_strips.h"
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

template <class Tile>
void add_fp8_dots(StoredTiles<Tile> stored, int blocks, const float* x, float* sums) {
  const Floats gain = splat(kGain<typename Tile::Levels>);
  Prefetcher<true> prefetcher{stored.data, kWeightPrefetch, stored.kBytesForBlock};
  Floats total = load(sums);
  for (int b = 0; b < blocks; ++b) {
    prefetcher.step();
    // Four sums, so that no addition waits for the one before.
    Floats dots[4] = {};
    for_each_input(stored.at(0, b), [&](int first, int i, Floats codes) {
      dots[i] = mul_add(codes, splat(x[b * kBlock + first + i]), dots[i]);
    });
    const Floats dot = (dots[0] + dots[1]) + (dots[2] + dots[3]);
    total = mul_add(dot, stored.at(0, b).scales(0) * gain, total);
  }
  store(sums, total);
}

// sums[t] += (the first `tiles` rows of tiles) . x[t]. x is padded with zeros to whole blocks.
template <class Tile>
void add_fp8_products(StoredTiles<Tile> stored, int tiles, int blocks, Matrix<const float> x,
                      int tokens, Matrix<float> sums) {
  if (tokens == 1) {
    for (int r = 0; r < tiles; ++r)
      add_fp8_dots(stored.from(r, 0), blocks, x.data, sums.data + r * kLanes);
    return;
  }
  const auto fill = [&](int r, int column, int depth, float* to) {
    for (int at = 0; at < depth; at += kBlock) {
      const StoredTile<Tile> tile = stored.at(r, (column + at) / kBlock);
      const Floats scales = tile.scales(0) * splat(kGain<typename Tile::Levels>);
      for_each_input(tile, [&](int first, int i, Floats codes) {
        store(to + (at + first + i) * kLanes, codes * scales);
      });
    }
  };
  const auto source = [&](int column, int depth) {
    const Matrix<const uint8_t> rows{stored.at(0, column / kBlock).at.block.bytes,
                                     static_cast<int64_t>(stored.row_bytes)};
    return rows_ahead(rows, tiles, depth / kBlock * stored.kBytesForBlock);
  };
  add_in_panels(fill, source, tiles, blocks * kBlock, x, tokens, sums);
}

}  // namespace
}  // namespace xpu_llm
