// Products with tiles whose every block is scaled as floats.
#pragma once

#include "cpu/kernels/rounded_input.h"
#include "cpu/kernels/stored_tiles.h"

namespace xpu_llm {
namespace {

// All that the arithmetic knows of a format. Those of one kind share their kernels for many tokens.
template <int Bits, bool HasMinimum, int Parts>
struct ScaledKind {
  static constexpr bool kIsStepped = false, kHasMinimum = HasMinimum;
  static constexpr int kParts = Parts;
  using Sums = std::conditional_t<Bits <= 5, NibbleSums, Ints>;

  using InputBlock = RoundedBlock<Parts>;

  // A tile decoded once, for many tokens.
  struct DecodedTile {
    Codes quads[kBlock / 4];
    Floats terms[Parts * (1 + HasMinimum)];

    XPU_LLM_INLINE Codes quad(int q) const { return quads[q]; }
    XPU_LLM_INLINE Floats scales(int part) const { return terms[part]; }
    XPU_LLM_INLINE Floats minimums(int part) const { return terms[Parts + part]; }

    template <class Tile>
    XPU_LLM_INLINE void read_scales(StoredTile<Tile> tile) {
      XPU_LLM_UNROLL
      for (int part = 0; part < Parts; ++part) {
        terms[part] = tile.scales(part);
        if constexpr (HasMinimum) terms[Parts + part] = tile.minimums(part);
      }
    }
  };

  static XPU_LLM_INLINE void add_products(Sums& sums, Codes codes, const int8_t* four) {
    if constexpr (Bits <= 5) {
      add_nibble_products(sums, codes, four);
    } else if constexpr (Bits == 8) {
      add_byte_products(sums, codes, four);
    } else {
      add_small_products(sums, codes, four);
    }
  }

  static XPU_LLM_INLINE Floats total(Sums sums, int32_t offset) {
    if constexpr (Bits == 5) {
      return wrapped_to_floats(sums, offset);
    } else {
      return to_floats(sums, offset);
    }
  }
};

// Half a block of 5-bit codes sums to no more than a whole one of nibbles.
template <class Tile>
using ScaledKindOf = ScaledKind<(1 << Tile::kBits) <= 16 * Tile::kParts ? 4
                                : kWraps<Tile>                          ? 5
                                                                        : larger(7, Tile::kBits),
                                Tile::kHasMinimum, Tile::kParts>;

// out[t] += tiles . x[t], for Tiles rows of tiles and Tokens tokens.
template <class K, int Tiles, int Tokens, class Source, bool Near>
XPU_LLM_NOINLINE void add_scaled_products(Source tiles, size_t blocks,
                                          Matrix<const typename K::InputBlock> x,
                                          Floats* __restrict out,
                                          Prefetcher<Near>& shared_prefetcher) {
  constexpr int kQuads = kBlock / 4 / K::kParts;
  Prefetcher<Near> prefetcher = shared_prefetcher;
  for (size_t b = 0; b < blocks; ++b) {
    prefetcher.step();
    XPU_LLM_UNROLL
    for (int part = 0; part < K::kParts; ++part) {
      typename K::Sums sums[Tokens][Tiles] = {};
      [[maybe_unused]] Octet<Codes> octets[Tiles];
      XPU_LLM_UNROLL
      for (int i = 0; i < kQuads; ++i) {
        const int q = part * kQuads + i;
        Codes codes[Tiles];
        XPU_LLM_UNROLL
        for (int r = 0; r < Tiles; ++r) {
          if constexpr (Source::kHasOctets) {
            if (q % 2 == 0) octets[r] = tiles.at(r, b).octet(q / 2);
            codes[r] = q % 2 ? octets[r].second : octets[r].first;
          } else {
            codes[r] = tiles.at(r, b).quad(q);
          }
        }
        XPU_LLM_UNROLL
        for (int t = 0; t < Tokens; ++t) {
          XPU_LLM_UNROLL
          for (int r = 0; r < Tiles; ++r)
            K::add_products(sums[t][r], codes[r], x.row(t)[b].codes + 4 * q);
        }
      }
      Floats scales[Tiles];
      XPU_LLM_UNROLL
      for (int r = 0; r < Tiles; ++r) scales[r] = tiles.at(r, b).scales(part);
      XPU_LLM_UNROLL
      for (int t = 0; t < Tokens; ++t) {
        const typename K::InputBlock& block = x.row(t)[b];
        XPU_LLM_UNROLL
        for (int r = 0; r < Tiles; ++r) {
          Floats& total = out[t * kTilesAtOnce + r];
          const Floats dot = K::total(sums[t][r], K::kHasMinimum ? 0 : block.offsets[part]);
          total = mul_add(dot, scales[r] * splat(block.scale), total);
          if constexpr (K::kHasMinimum)
            total = mul_add(tiles.at(r, b).minimums(part), splat(block.sums[part]), total);
        }
      }
    }
  }
  shared_prefetcher = prefetcher;
}

}  // namespace
}  // namespace xpu_llm
