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

  // Starting from the zero point's share spares an addition.
  static constexpr bool kStartsAtOffset = std::is_same_v<Sums, Ints> && !HasMinimum;
  static XPU_LLM_INLINE Sums first_sums(const InputBlock& x, int part) {
    if constexpr (kStartsAtOffset) return as_ints(splat_word(x.offsets[part]));
    return Sums();
  }

  // `sums` began as first_sums, and `scales` are the tile's for that part.
  template <class AnyTile>
  static XPU_LLM_INLINE void add_scaled(Floats& total, Sums sums, const AnyTile& tile,
                                        Floats scales, const InputBlock& x, int part) {
    Floats dot;
    if constexpr (Bits == 5) {
      dot = wrapped_to_floats(sums, x.offsets[part]);
    } else {
      dot = to_floats(sums, HasMinimum || kStartsAtOffset ? 0 : x.offsets[part]);
    }
    total = mul_add(dot, scales * splat(x.scale), total);
    if constexpr (HasMinimum) total = mul_add(tile.minimums(part), splat(x.sums[part]), total);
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
  // GCC would store to `out` after each block, which costs a fifth.
  Floats totals[Tokens][Tiles];
  each_cell<Tokens, Tiles>([&](int t, int r) { totals[t][r] = out[t * kTilesAtOnce + r]; });
  for (size_t b = 0; b < blocks; ++b) {
    prefetcher.step();
    XPU_LLM_UNROLL
    for (int part = 0; part < K::kParts; ++part) {
      typename K::Sums sums[Tokens][Tiles];
      each_cell<Tokens, Tiles>([&](int t, int r) XPU_LLM_INLINE_LAMBDA {
        sums[t][r] = K::first_sums(x.row(t)[b], part);
      });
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
        XPU_LLM_UNROLL
        for (int r = 0; r < Tiles; ++r)
          K::add_scaled(totals[t][r], sums[t][r], tiles.at(r, b), scales[r], x.row(t)[b], part);
      }
    }
  }
  each_cell<Tokens, Tiles>([&](int t, int r) { out[t * kTilesAtOnce + r] = totals[t][r]; });
  shared_prefetcher = prefetcher;
}

}  // namespace
}  // namespace xpu_llm
