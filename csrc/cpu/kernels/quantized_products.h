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
  XPU_LLM_INLINE void prefetch_ahead() const {
    XPU_LLM_UNROLL
    for (int i = 0; i < Tile::kBytes; i += 64) prefetch(bytes, kWeightPrefetch + i);
  }
};

// A tile decoded once, for many tokens.
struct DecodedTile {
  Codes quads[kBlock / 4];
  Floats row_scales;

  XPU_LLM_INLINE Codes quad(int q) const { return quads[q]; }
  XPU_LLM_INLINE Floats scales() const { return row_scales; }
  XPU_LLM_INLINE void prefetch_ahead() const {}
};

// out[t] += tiles . x[t], for Tokens tokens whose blocks are `x_stride` apart.
template <class Tile, int Tokens, class Source>
XPU_LLM_NOINLINE void add_tile_products(const Source* tiles, int blocks, const InputBlock* x,
                                        int64_t x_stride, Floats* __restrict out) {
  using Sums = std::conditional_t<Tile::kBits == 8, Ints, NibbleSums>;
  for (int b = 0; b < blocks; ++b, ++x) {
    tiles[b].prefetch_ahead();
    Sums sums[Tokens] = {};
    XPU_LLM_UNROLL
    for (int q = 0; q < kBlock / 4; ++q) {
      const Codes codes = tiles[b].quad(q);
      XPU_LLM_UNROLL
      for (int t = 0; t < Tokens; ++t) {
        if constexpr (Tile::kBits == 8) {
          add_byte_products(sums[t], codes, x[t * x_stride].codes + 4 * q);
        } else {
          add_nibble_products(sums[t], codes, x[t * x_stride].codes + 4 * q);
        }
      }
    }
    const Floats scales = tiles[b].scales();
    XPU_LLM_UNROLL
    for (int t = 0; t < Tokens; ++t) {
      const InputBlock& block = x[t * x_stride];
      out[t] = mul_add(to_floats(sums[t], block.offset), scales * splat(block.scale), out[t]);
    }
  }
}

// out[t] += (one row of tiles) . x[t], for any number of tokens.
template <class Tile>
void add_quantized_products(const StoredTile<Tile>* tiles, int blocks, const InputBlock* x,
                            int tokens, Floats* out) {
  const auto for_all_tokens = [&](const auto* source, int first_block, int count) {
    in_groups<kTokensAtOnce>(tokens, [&](int first, auto size) {
      add_tile_products<Tile, size()>(source, count, x + int64_t{first} * blocks + first_block,
                                      blocks, out + first);
    });
  };
  if (tokens <= kTokensAtOnce) return for_all_tokens(tiles, 0, blocks);
  for (int first = 0; first < blocks; first += kPanelBlocks) {
    const int count = smaller(kPanelBlocks, blocks - first);
    if (tokens <= 2 * kTokensAtOnce) {
      for_all_tokens(tiles + first, first, count);
      continue;
    }
    DecodedTile panel[kPanelBlocks];
    for (int b = 0; b < count; ++b) {
      const StoredTile<Tile>& tile = tiles[first + b];
      tile.prefetch_ahead();
      XPU_LLM_UNROLL
      for (int q = 0; q < kBlock / 4; ++q) panel[b].quads[q] = tile.quad(q);
      panel[b].row_scales = tile.scales();
    }
    for_all_tokens(panel, first, count);
  }
}

}  // namespace
}  // namespace xpu_llm
