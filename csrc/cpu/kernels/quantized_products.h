// Products of quantized tiles with activations rounded to int8.
#pragma once

#include "cpu/kernels/common.h"

namespace xpu_llm {
namespace {

struct InputBlock {
  int8_t codes[kBlock];
  float scale;
  int32_t offset;  // what the weights' zero point adds to the block's integer dot product
};

// How far ahead of the kernel the weights are prefetched, in bytes.
constexpr size_t kWeightPrefetch = 2048;
// Blocks in a panel, which must stay in the first-level cache while all tokens pass over it.
constexpr int kPanelBlocks = 16;

// One token's results for the tiles that are multiplied together.
struct TileSums {
  Floats tile[kTilesAtOnce];
};

template <class Tile>
constexpr int kZeroLeft = Tile::kBits == 8 ? kByteZeroLeft : Tile::kZero;

// `x` is padded with zeros to whole blocks.
template <class Tile>
void quantize_input(const float* x, int blocks, InputBlock* out) {
  for (int b = 0; b < blocks; ++b, x += kBlock) {
    const Floats low = load(x), high = load(x + kLanes);
    const float largest = largest_magnitude(low, high);
    const Floats inverse = splat(largest > kTiny ? 127 / largest : 0);
    out[b].scale = largest / 127;
    out[b].offset = -kZeroLeft<Tile> * store_rounded(out[b].codes, low * inverse, high * inverse);
  }
}

// A tile as it is stored. quad(q) is every row's codes for inputs 4q to 4q + 3.
template <class Tile>
struct StoredTile {
  uint8_t bytes[Tile::kBytes];

  XPU_LLM_INLINE Codes quad(int q) const {
    if constexpr (Tile::kBits == 8) return load_codes(bytes + 64 * q);
    const Codes both = load_codes(bytes + 64 * (q / 2));
    return q % 2 ? high_nibbles(both) : low_nibbles(both);
  }
  XPU_LLM_INLINE Floats scales() const {
    return load(reinterpret_cast<const Half*>(bytes + Tile::kCodeBytes));
  }
};

// A tile decoded once, for many tokens.
struct DecodedTile {
  Codes quads[kBlock / 4];
  Floats row_scales;

  XPU_LLM_INLINE Codes quad(int q) const { return quads[q]; }
  XPU_LLM_INLINE Floats scales() const { return row_scales; }
};

// Asks for memory a few lines at a time, so that it arrives while the arithmetic goes on.
template <bool Near>
struct Prefetcher {
  const void* base;
  size_t offset;
  int bytes_per_step;

  XPU_LLM_INLINE void step() {
    for (int i = 0; i < bytes_per_step; i += 64)
      Near ? prefetch(base, offset + i) : prefetch_far(base, offset + i);
    offset += bytes_per_step;
  }
};

// out[t] += tiles . x[t], for Tiles rows of tiles and Tokens tokens.
template <class Tile, int Tiles, int Tokens, class Source, bool Near>
XPU_LLM_NOINLINE void add_tile_products(Matrix<const Source> tiles, int blocks,
                                        Matrix<const InputBlock> x, Floats* __restrict out,
                                        Prefetcher<Near>& shared_prefetcher) {
  using Sums = std::conditional_t<Tile::kBits == 8, Ints, NibbleSums>;
  Prefetcher<Near> prefetcher = shared_prefetcher;
  for (int b = 0; b < blocks; ++b) {
    prefetcher.step();
    Sums sums[Tokens][Tiles] = {};
    XPU_LLM_UNROLL
    for (int q = 0; q < kBlock / 4; ++q) {
      Codes codes[Tiles];
      XPU_LLM_UNROLL
      for (int r = 0; r < Tiles; ++r) codes[r] = tiles.row(r)[b].quad(q);
      XPU_LLM_UNROLL
      for (int t = 0; t < Tokens; ++t) {
        XPU_LLM_UNROLL
        for (int r = 0; r < Tiles; ++r) {
          if constexpr (Tile::kBits == 8) {
            add_byte_products(sums[t][r], codes[r], x.row(t)[b].codes + 4 * q);
          } else {
            add_nibble_products(sums[t][r], codes[r], x.row(t)[b].codes + 4 * q);
          }
        }
      }
    }
    Floats scales[Tiles];
    XPU_LLM_UNROLL
    for (int r = 0; r < Tiles; ++r) scales[r] = tiles.row(r)[b].scales();
    XPU_LLM_UNROLL
    for (int t = 0; t < Tokens; ++t) {
      const InputBlock& block = x.row(t)[b];
      XPU_LLM_UNROLL
      for (int r = 0; r < Tiles; ++r) {
        Floats& total = out[t * kTilesAtOnce + r];
        total = mul_add(to_floats(sums[t][r], block.offset), scales[r] * splat(block.scale), total);
      }
    }
  }
  shared_prefetcher = prefetcher;
}

// out[t] += (Tiles rows of tiles) . x[t], for any number of tokens.
template <class Tile, int Tiles>
void add_quantized_products(const StoredTile<Tile>* first_tile, int blocks, const InputBlock* input,
                            int tokens, TileSums* out) {
  const Matrix<const StoredTile<Tile>> tiles{first_tile, blocks};
  const Matrix<const InputBlock> x{input, blocks};
  if (tokens == 1) {
    Prefetcher<true> prefetcher{first_tile, kWeightPrefetch, kPrefetchesForOneToken * Tile::kBytes};
    for (int r = 0; r < Tiles; ++r)
      add_tile_products<Tile, 1, 1>(tiles.at(r, 0), blocks, x, out->tile + r, prefetcher);
    return;
  }

  // The rows that come next are fetched over all of the passes over these.
  const int passes = ceil_div(tokens, kTokensAtOnce);
  Prefetcher<false> prefetcher{first_tile, size_t{Tiles} * blocks * Tile::kBytes,
                               ceil_div(Tiles * Tile::kBytes, passes)};
  const auto for_all_tokens = [&](auto source, int first_block, int count) {
    in_groups<kTokensAtOnce>(tokens, [&](int first, auto size) {
      add_tile_products<Tile, Tiles, size()>(source, count, x.at(first, first_block),
                                             out[first].tile, prefetcher);
    });
  };
  if (passes == 1) return for_all_tokens(tiles, 0, blocks);
  for (int first = 0; first < blocks; first += kPanelBlocks) {
    const int count = smaller(kPanelBlocks, blocks - first);
    if (passes == 2) {
      for_all_tokens(tiles.at(0, first), first, count);
      continue;
    }
    DecodedTile panel[Tiles][kPanelBlocks];
    for (int r = 0; r < Tiles; ++r) {
      for (int b = 0; b < count; ++b) {
        const StoredTile<Tile>& tile = tiles.row(r)[first + b];
        XPU_LLM_UNROLL
        for (int q = 0; q < kBlock / 4; ++q) panel[r][b].quads[q] = tile.quad(q);
        panel[r][b].row_scales = tile.scales();
      }
    }
    for_all_tokens(Matrix<const DecodedTile>{panel[0], kPanelBlocks}, first, count);
  }
}

}  // namespace
}  // namespace xpu_llm
