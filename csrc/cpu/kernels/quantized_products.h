// Products of tiles of integers with activations rounded to int8.
#pragma once

#include "cpu/kernels/rounded_input.h"
#include "cpu/kernels/scaled_products.h"
#include "cpu/kernels/stepped_products.h"
#include "cpu/kernels/stored_tiles.h"
#ifdef XPU_LLM_WITH_EXTENSIONS
#include "cpu/kernels/amx_products.h"
#endif

namespace xpu_llm {
namespace {

template <class Tile>
using KindOf = std::conditional_t<kIsStepped<Tile>, SteppedKindOf<Tile>, ScaledKindOf<Tile>>;

// A token's results are the same for every Tiles, Tokens and source, to the last bit.
template <class K, int Tiles, int Tokens, class... Arguments>
XPU_LLM_INLINE void add_tile_products(Arguments&&... arguments) {
  if constexpr (K::kIsStepped) {
    add_stepped_products<K, Tiles, Tokens>(arguments...);
  } else {
    add_scaled_products<K, Tiles, Tokens>(arguments...);
  }
}

template <class K, class Source>
XPU_LLM_NOINLINE void add_for_all_tokens(Source source, int tiles, int blocks,
                                         Matrix<const typename K::InputBlock> x, int tokens,
                                         Floats* out, Prefetcher<false>& prefetcher) {
  with_count<kTilesAtOnce>(tiles, [&](auto rows) {
    constexpr int kTiles = rows();
    in_groups<kTokensAtOnce>(tokens, [&](int first, auto size) {
      add_tile_products<K, kTiles, size()>(source, blocks, x.at(first, 0),
                                           out + first * kTilesAtOnce, prefetcher);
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
  out.read_scales(tile);
}

template <class Tile>
void add_block_products(StoredTiles<Tile> stored, int tiles, int blocks,
                        Matrix<const InputBlockOf<Tile>> x, int tokens, Floats* out, bool has_amx) {
  using K = KindOf<Tile>;
  constexpr int kBytes = StoredTiles<Tile>::kBytesForBlock;
  // Unpacking these again in each of a few passes costs less than a panel.
  constexpr bool kUnpacksCheaply =
      !Tile::kIsTable && (K::kIsStepped || !Tile::kHasMinimum) && Tile::kBits % 4 == 0;
  if (tokens == 1) {
    Prefetcher<true> prefetcher{stored.data, kWeightPrefetch, prefetches_for_one_token() * kBytes};
    for (int r = 0; r < tiles; ++r)
      add_tile_products<K, 1, 1>(stored.from(r, 0), blocks, x, out + r, prefetcher);
    return;
  }

  constexpr bool kSuitsAmx = kHasExtensions && !K::kIsStepped;
  const bool uses_amx = kSuitsAmx && has_amx && tiles == kTilesAtOnce && tokens >= kManyTokens;
  // The rows that come next are fetched over all of the passes over these.
  const int passes = ceil_div(tokens, uses_amx ? kManyTokens : kTokensAtOnce);
  const bool is_bound_by_memory = tokens <= kTokensAtOnce * larger(4, Tile::kBits) / 4;
  Prefetcher<false> prefetcher{stored.data, tiles * stored.row_bytes,
                               ceil_div(tiles * kBytes, passes), is_bound_by_memory};
  const auto multiply_by = [&](auto source, int first, int count) {
    add_for_all_tokens<K>(source, tiles, count, x.at(0, first), tokens, out, prefetcher);
  };
  if constexpr (kUnpacksCheaply) {
    if (tokens <= kTokensAtOnce) return multiply_by(stored, 0, blocks);
  }
  for (int first = 0; first < blocks; first += kPanelBlocks) {
    const int count = smaller(kPanelBlocks, blocks - first);
    if constexpr (kUnpacksCheaply) {
      if (tokens <= 2 * kTokensAtOnce) {
        multiply_by(stored.from(0, first), first, count);
        continue;
      }
    }
    typename K::DecodedTile panel[kTilesAtOnce][kPanelBlocks];
    for (int r = 0; r < tiles; ++r)
      for (int b = 0; b < count; ++b) decode_tile(stored.at(r, first + b), panel[r][b]);
    const Panel<typename K::DecodedTile> decoded{panel};
    if constexpr (kSuitsAmx) {
      if (uses_amx) {
        add_amx_products(K{}, decoded, count, x.at(0, first), tokens, out, prefetcher);
        continue;
      }
    }
    multiply_by(decoded, first, count);
  }
}

// out[t] += (the first `tiles` rows of tiles) . x[t], for any number of tokens. Each has
// kTilesAtOnce places in `out`.
template <class Tile>
void add_quantized_products(StoredTiles<Tile> stored, int tiles, int blocks,
                            const InputBlockOf<Tile>* input, int tokens, Floats* out,
                            bool has_amx) {
  using Block = InputBlockOf<Tile>;
  const Matrix<const Block> x{input, rounded_row_size<Block>(blocks)};
  add_block_products(stored, tiles, blocks, x, tokens, out, has_amx);
  Prefetcher<false> idle{stored.data, 0, 0};
  for (int t = 0; t < tokens; ++t) {
    const Remainders<const Block> remainders{x.row(t) + blocks};
    for (int i = 0; i < remainders.count(); ++i) {
      const Matrix<const Block> remainder{&remainders.at(i).rounded, 0};
      for (int r = 0; r < tiles; ++r) {
        typename KindOf<Tile>::DecodedTile panel[1][kPanelBlocks];
        decode_tile(stored.at(r, remainders.at(i).block), panel[0][0]);
        add_tile_products<KindOf<Tile>, 1, 1>(Panel<typename KindOf<Tile>::DecodedTile>{panel}, 1,
                                              remainder, out + t * kTilesAtOnce + r, idle);
      }
    }
  }
}

}  // namespace
}  // namespace xpu_llm
