// Many tokens' products with float weights, both rounded to bfloat16, on AMX or AVX-512 BF16.
#pragma once

#include "cpu/kernels/fp8_products.h"

namespace xpu_llm {
namespace {

constexpr int kPairPanelWidth = 256;
// That many inputs of each row of tiles, a pair of them in each lane.
using PairPanel = Codes[kTilesAtOnce][kPairPanelWidth / 2];

// x fills whole blocks.
XPU_LLM_INLINE void store_as_bf16(const float* x, int padded, Bf16* out) {
  for (int i = 0; i < padded; i += kBlock)
    store(out + i, rounded_to_bf16(load(x + i), load(x + i + kLanes)));
}

// For up to 16 rows. The rest is zero, as is the end of the last block.
template <class T>
XPU_LLM_NOINLINE void pair_rows(Matrix<const T> rows, int count, int width, Codes* pairs) {
  for (int i = 0; i < width; i += kBlock) {
    Floats square[kLanes];
    for (int r = 0; r < count; ++r) {
      const T* from = rows.row(r) + i;
      prefetch_far(from, kPairPanelWidth * sizeof(T));
      const int left = width - i, second = smaller(left, kLanes);
      const Codes both =
          std::is_same_v<T, Bf16> && left >= kBlock
              ? load_codes(reinterpret_cast<const uint8_t*>(from))
              : rounded_to_bf16(load_up_to(from, left), load_up_to(from + second, left - second));
      square[r] = as_floats(both, 0);
    }
    for (int r = count; r < kLanes; ++r) square[r] = splat(0);
    store_transposed(reinterpret_cast<float*>(pairs + i / 2), square);
  }
}

template <class Tile>
XPU_LLM_NOINLINE void pair_fp8_tiles(StoredTiles<Tile> stored, int blocks, Codes* pairs) {
  Prefetcher<true> prefetcher{stored.at(0, 0).at.block.bytes, kWeightPrefetch,
                              stored.kBytesForBlock};
  for (int b = 0; b < blocks; ++b, pairs += kBlock / 2) {
    prefetcher.step();
    const Floats scales = stored.at(0, b).scales(0) * splat(kGain<typename Tile::Levels>);
    Floats before = splat(0);
    for_each_input(stored.at(0, b), [&](int first, int i, Floats codes) {
      if (i % 2) pairs[(first + i) / 2] = paired_as_bf16(before, codes * scales);
      before = codes * scales;
    });
  }
}

template <int Tokens, int Tiles>
XPU_LLM_NOINLINE void add_pairs_in_vectors(const PairPanel& panel, int depth, Matrix<const Bf16> x,
                                           Matrix<float> out) {
  Floats sums[Tokens][Tiles];
  each_cell<Tokens, Tiles>([&](int t, int r) { sums[t][r] = load(out.row(t) + r * kLanes); });
  for (int i = 0; i < depth / 2; ++i) {
    each_cell<Tokens, Tiles>([&](int t, int r) XPU_LLM_INLINE_LAMBDA {
      add_pair_products(sums[t][r], panel[r][i], x.row(t) + 2 * i);
    });
  }
  each_cell<Tokens, Tiles>([&](int t, int r) { store(out.row(t) + r * kLanes, sums[t][r]); });
}

XPU_LLM_NOINLINE void add_pairs_on_amx(TileRegisters& registers, const PairPanel& panel, int depth,
                                       Matrix<const Bf16> x, int tokens, Matrix<float> out) {
  static_assert(kTilesAtOnce == 2);
  const int x_stride = static_cast<int>(x.stride * sizeof(Bf16));
  const int out_stride = static_cast<int>(out.stride * sizeof(float));
  finish_stores();
  for (int first = 0; first < tokens; first += 2 * kAmxTokens) {
    const int second = first + kAmxTokens, more = smaller(kAmxTokens, larger(0, tokens - second));
    registers.shape(smaller(kAmxTokens, tokens - first), more, kBlock * sizeof(Bf16));
    _tile_loadd(0, out.row(first), out_stride);
    _tile_loadd(1, out.row(first) + kLanes, out_stride);
    if (more) {
      _tile_loadd(2, out.row(second), out_stride);
      _tile_loadd(3, out.row(second) + kLanes, out_stride);
    }
    for (int i = 0; i < depth; i += kBlock) {
      _tile_loadd(4, x.row(first) + i, x_stride);
      _tile_loadd(6, panel[0] + i / 2, 64);
      _tile_dpbf16ps(0, 4, 6);
      _tile_loadd(7, panel[1] + i / 2, 64);
      _tile_dpbf16ps(1, 4, 7);
      if (!more) continue;
      _tile_loadd(5, x.row(second) + i, x_stride);
      _tile_dpbf16ps(2, 5, 6);
      _tile_dpbf16ps(3, 5, 7);
    }
    _tile_stored(0, out.row(first), out_stride);
    _tile_stored(1, out.row(first) + kLanes, out_stride);
    if (more) {
      _tile_stored(2, out.row(second), out_stride);
      _tile_stored(3, out.row(second) + kLanes, out_stride);
    }
  }
}

// sums[t] += (`tiles` rows of tiles) . x[t]. pair(r, column, depth, to) fills a row of the panel.
template <class Pair>
void add_bf16_products(Pair pair, int tiles, int padded, Matrix<const Bf16> x, int tokens,
                       Matrix<float> sums, bool has_amx) {
  PairPanel panel;
  TileRegisters registers;
  for (int column = 0; column < padded; column += kPairPanelWidth) {
    const int depth = smaller(kPairPanelWidth, padded - column);
    for (int r = 0; r < tiles; ++r) pair(r, column, depth, panel[r]);
    if (has_amx && tiles == kTilesAtOnce) {
      add_pairs_on_amx(registers, panel, depth, x.at(0, column), tokens, sums);
      continue;
    }
    with_count<kTilesAtOnce>(tiles, [&](auto rows) {
      constexpr int kTiles = rows();
      in_groups<kAccumulators>(tokens, [&](int first, auto size) {
        add_pairs_in_vectors<size(), kTiles>(panel, depth, x.at(first, column), sums.at(first, 0));
      });
    });
  }
}

// sums[t] += (up to a strip of rows, from `row` on) . x[t]
void add_bf16_strip(const Segment& segment, int row, int rows, int width, Matrix<const Bf16> x,
                    int tokens, Matrix<float> sums, bool has_amx) {
  const auto add = [&](auto pair) {
    add_bf16_products(pair, ceil_div(rows, kTileRows), round_up(width, kBlock), x, tokens, sums,
                      has_amx);
  };
  with_format(
      segment.format,
      [&](auto tag) {
        using T = typename decltype(tag)::Type;
        const Matrix<const T> weights{static_cast<const T*>(segment.data), width};
        add([&](int r, int column, int depth, Codes* pairs) {
          pair_rows(weights.at(row + r * kTileRows, column),
                    smaller(kTileRows, rows - r * kTileRows), smaller(depth, width - column),
                    pairs);
        });
      },
      [&](auto tag) {
        using Tile = typename decltype(tag)::Type;
        if constexpr (Tile::kIsFloat) {
          const auto stored = tiles_of<Tile>(segment, ceil_div(width, kBlock));
          add([&](int r, int column, int depth, Codes* pairs) {
            pair_fp8_tiles(stored.from(row / kTileRows + r, column / kBlock), depth / kBlock,
                           pairs);
          });
        }
      });
}

}  // namespace
}  // namespace xpu_llm
