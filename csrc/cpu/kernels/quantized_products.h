// Products of tiles of integers with activations rounded to int8.
#pragma once

#include "cpu/kernels/rounded_input.h"
#include "cpu/kernels/stepped_products.h"
#include "cpu/kernels/stored_tiles.h"

namespace xpu_llm {
namespace {

// Blocks in a panel, which must stay in the first-level cache while all tokens pass over it.
constexpr int kPanelBlocks = 16;

// One token's results for the tiles that are multiplied together.
struct TileSums {
  Floats tile[kTilesAtOnce];
};

// All that the arithmetic knows of a format. Those of one kind share their kernels for many tokens.
template <int Bits, bool HasMinimum, int Parts>
struct Kind {
  static constexpr bool kHasMinimum = HasMinimum;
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
  };

  struct Panel {
    static constexpr bool kHasOctets = false;
    const DecodedTile (*tiles)[kPanelBlocks];

    XPU_LLM_INLINE const DecodedTile& at(size_t row, size_t block) const {
      return tiles[row][block];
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
using KindOf = Kind<(1 << Tile::kBits) <= 16 * Tile::kParts ? 4
                    : kWraps<Tile>                          ? 5
                                                            : larger(7, Tile::kBits),
                    Tile::kHasMinimum, Tile::kParts>;

// out[t] += tiles . x[t], for Tiles rows of tiles and Tokens tokens.
template <class K, int Tiles, int Tokens, class Source, bool Near>
XPU_LLM_NOINLINE void add_tile_products(Source tiles, size_t blocks,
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

template <class K, class Source>
XPU_LLM_NOINLINE void add_for_all_tokens(Source source, int tiles, int blocks,
                                         Matrix<const typename K::InputBlock> x, int tokens,
                                         TileSums* out, Prefetcher<false>& prefetcher) {
  with_count<kTilesAtOnce>(tiles, [&](auto rows) {
    constexpr int kTiles = rows();
    in_groups<kTokensAtOnce>(tokens, [&](int first, auto size) {
      add_tile_products<K, kTiles, size()>(source, blocks, x.at(first, 0), out[first].tile,
                                           prefetcher);
    });
  });
}

template <class Tile>
XPU_LLM_INLINE void decode_tile(StoredTile<Tile> tile, typename KindOf<Tile>::DecodedTile& out) {
  XPU_LLM_UNROLL
  for (int o = 0; o < kBlock / 8; ++o) {
    const Octet<Codes> both = tile.octet(o);
    out.quads[2 * o] = both.first;
    out.quads[2 * o + 1] = both.second;
  }
  XPU_LLM_UNROLL
  for (int part = 0; part < Tile::kParts; ++part) {
    out.terms[part] = tile.scales(part);
    if constexpr (Tile::kHasMinimum) out.terms[Tile::kParts + part] = tile.minimums(part);
  }
}

template <class Tile>
void add_block_products(StoredTiles<Tile> stored, int tiles, int blocks,
                        Matrix<const InputBlockOf<Tile>> x, int tokens, TileSums* out) {
  using K = KindOf<Tile>;
  constexpr int kBytes = StoredTiles<Tile>::kBytesForBlock;
  // Unpacking these again in each of a few passes costs less than a panel.
  constexpr bool kUnpacksCheaply = !Tile::kIsTable && !Tile::kHasMinimum && Tile::kBits % 4 == 0;
  if (tokens == 1) {
    Prefetcher<true> prefetcher{stored.data, kWeightPrefetch, prefetches_for_one_token() * kBytes};
    for (int r = 0; r < tiles; ++r) {
      const int done = kIsStepped<Tile> ? blocks / 2 * 2 : 0;
      if constexpr (kIsStepped<Tile>)
        add_stepped_products<Tile>(stored.from(r, 0).data, blocks / 2, x.data, out->tile[r],
                                   prefetcher);
      add_tile_products<K, 1, 1>(stored.from(r, done), blocks - done, x.at(0, done), out->tile + r,
                                 prefetcher);
    }
    return;
  }

  // The rows that come next are fetched over all of the passes over these.
  const int passes = ceil_div(tokens, kTokensAtOnce);
  Prefetcher<false> prefetcher{stored.data, tiles * stored.row_bytes,
                               ceil_div(tiles * kBytes, passes), passes == 1};
  const auto multiply_by = [&](auto source, int first, int count) {
    add_for_all_tokens<K>(source, tiles, count, x.at(0, first), tokens, out, prefetcher);
  };
  if constexpr (kUnpacksCheaply) {
    if (passes == 1) return multiply_by(stored, 0, blocks);
  }
  for (int first = 0; first < blocks; first += kPanelBlocks) {
    const int count = smaller(kPanelBlocks, blocks - first);
    if constexpr (kUnpacksCheaply) {
      if (passes == 2) {
        multiply_by(stored.from(0, first), first, count);
        continue;
      }
    }
    typename K::DecodedTile panel[kTilesAtOnce][kPanelBlocks];
    for (int r = 0; r < tiles; ++r)
      for (int b = 0; b < count; ++b) decode_tile(stored.at(r, first + b), panel[r][b]);
    multiply_by(typename K::Panel{panel}, first, count);
  }
}

// out[t] += (the first `tiles` rows of tiles) . x[t], for any number of tokens.
template <class Tile>
void add_quantized_products(StoredTiles<Tile> stored, int tiles, int blocks,
                            const InputBlockOf<Tile>* input, int tokens, TileSums* out) {
  using Block = InputBlockOf<Tile>;
  const Matrix<const Block> x{input, rounded_row_size<Block>(blocks)};
  add_block_products(stored, tiles, blocks, x, tokens, out);
  Prefetcher<true> idle{stored.data, 0, 0};
  for (int t = 0; t < tokens; ++t) {
    const Remainders<const Block> remainders{x.row(t) + blocks};
    for (int i = 0; i < remainders.count(); ++i) {
      for (int r = 0; r < tiles; ++r)
        add_tile_products<KindOf<Tile>, 1, 1>(stored.from(r, remainders.at(i).block), 1,
                                              {&remainders.at(i).rounded, 0}, out[t].tile + r,
                                              idle);
    }
  }
}

}  // namespace
}  // namespace xpu_llm
