// Products with tiles whose blocks have integer steps under a super-block's scale. The steps
// multiply 16-bit sums as these are widened, which costs nothing, and the scale comes in once.
#pragma once

#include "cpu/kernels/rounded_input.h"
#include "cpu/kernels/stored_tiles.h"

namespace xpu_llm {
namespace {

constexpr int kSuperBlock = 8;
static_assert(kPanelBlocks % kSuperBlock == 0);

// A signed byte for each of four parts.
struct StepWords {
  Codes steps, minimums;
};

XPU_LLM_INLINE Codes low_nibbles_as_bytes(Codes word) {
  const Codes pairs = (word & 0xFFu) | ((word & 0xFF00u) << 8);
  return (pairs | (pairs << 4)) & 0x0F0F0F0Fu;
}

// Those of parts 4i to 4i + 3 of a super-block. scalings.h reads the same layouts as floats.
template <int Parts>
XPU_LLM_INLINE StepWords step_words(scalings::SuperBlockSymmetric<Parts>, TileReader header,
                                    int i) {
  return {header.word(kHalfRun + i * kWordRun) ^ splat_word(0x80808080u), splat_word(0)};
}
XPU_LLM_INLINE StepWords step_words(scalings::RotatedNibbles, TileReader header, int i) {
  const Codes nibbles = low_nibbles_as_bytes(header.word(kHalfRun) >> 16 * i);
  return {(nibbles << 1) | splat_word(0x01010101u), splat_word(0)};
}
XPU_LLM_INLINE StepWords step_words(scalings::HalfBlockAffine, TileReader header, int i) {
  const Codes both = header.word(2 * kHalfRun + i * kWordRun);
  return {both & 0x0F0F0F0Fu, (both >> 4) & 0x0F0F0F0Fu};
}
XPU_LLM_INLINE StepWords step_words(scalings::SuperBlockAffine, TileReader header, int i) {
  const Codes bytes = header.word(2 * kHalfRun + i * kWordRun);
  const Codes low = low_nibbles_as_bytes(header.word(2 * kHalfRun + 2 * kWordRun) >> 16 * i);
  return {bytes & 0x3F3F3F3Fu, low | ((bytes >> 2) & 0x30303030u)};
}

// times_step gives this many times the product.
constexpr float kStepGain = 256;

// A stored tile, with what DecodedTile offers.
template <class Tile>
struct SteppedTile : StoredTile<Tile> {
  // Blocks that share their StepWords.
  static constexpr int kGroup = 4 / Tile::kParts;

  XPU_LLM_INLINE SteppedTile later(int blocks) const {
    const auto& at = this->at;
    return {{{at.header, {at.block.bytes + blocks * Tile::kBlockBytes}, at.index + blocks}}};
  }
  XPU_LLM_INLINE StepWords words() const {
    return step_words(typename Tile::Scaling{}, this->at.header, this->at.index / kGroup);
  }
  XPU_LLM_INLINE Floats scale() const { return this->at.header.half(0) * splat(1 / kStepGain); }
  XPU_LLM_INLINE Floats minimum_scale() const {
    return this->at.header.half(kHalfRun) * splat(Tile::kParts == 1 ? 1 : 1 / kStepGain);
  }
};

// A run's sums fit 16 bits. If IsWide, two runs' products with their steps may not fit 32.
template <int Runs, int Parts, bool HasMinimum, bool IsWide>
struct SteppedKind {
  static constexpr bool kIsStepped = true, kHasMinimum = HasMinimum, kIsWide = IsWide;
  static constexpr int kRuns = Runs, kParts = Parts;
  using InputBlock = RoundedBlock<Runs>;

  struct DecodedTile {
    static constexpr int kGroup = 1;
    Codes quads[kBlock / 4], steps[1 + HasMinimum];
    Floats scales[1 + HasMinimum];

    XPU_LLM_INLINE const DecodedTile& later(int blocks) const { return this[blocks]; }
    XPU_LLM_INLINE Codes quad(int q) const { return quads[q]; }
    XPU_LLM_INLINE StepWords words() const { return {steps[0], steps[HasMinimum]}; }
    XPU_LLM_INLINE Floats scale() const { return scales[0]; }
    XPU_LLM_INLINE Floats minimum_scale() const { return scales[HasMinimum]; }

    template <class Tile>
    XPU_LLM_INLINE void read_scales(StoredTile<Tile> stored) {
      const SteppedTile<Tile> tile{stored};
      const StepWords words = tile.words();
      const int shift = tile.at.index * Parts % 4 * 8;
      steps[0] = words.steps >> shift;
      if constexpr (HasMinimum) steps[1] = words.minimums >> shift;
      scales[0] = tile.scale();
      if constexpr (HasMinimum) scales[1] = tile.minimum_scale();
    }
  };

  template <class Tile>
  static XPU_LLM_INLINE SteppedTile<Tile> stepped(StoredTile<Tile> tile) {
    return {tile};
  }
  static XPU_LLM_INLINE const DecodedTile& stepped(const DecodedTile& tile) { return tile; }

  // What the minimums' scale multiplies.
  static XPU_LLM_INLINE Floats add_minimums(Codes minimums, int byte, const InputBlock& x,
                                            Floats total) {
    if constexpr (Parts == 1) {
      return mul_add(to_floats(as_ints((minimums >> 8 * byte) & 255u), 0), splat(x.sums[0]), total);
    } else {
      const Ints both = steps_times_pair(minimums, byte, x.short_sums);
      return mul_add(to_floats(both, 0), splat(x.scale), total);
    }
  }
};

template <class Tile>
using SteppedKindOf = SteppedKind<kRuns<Tile>, Tile::kParts, Tile::kHasMinimum, Tile::kBits == 6>;

// For one block, whose first step is that `byte` of `words`.
template <class K, int Tiles, int Tokens, class TileAt>
XPU_LLM_INLINE void add_stepped_block(TileAt tile_at, const StepWords* words, int byte,
                                      Matrix<const typename K::InputBlock> x,
                                      Floats (&totals)[Tokens][Tiles]) {
  constexpr int kQuads = kBlock / 4 / K::kRuns;
  Ints dots[Tokens][Tiles];
  each_cell<K::kRuns, 1>([&](int run, int) XPU_LLM_INLINE_LAMBDA {
    NibbleSums sums[Tokens][Tiles];
    each_cell<Tokens, Tiles>([&](int t, int r) XPU_LLM_INLINE_LAMBDA {
      sums[t][r] = NibbleSums(as_ints(splat_word(K::kHasMinimum ? 0 : x.row(t)->offsets[run])));
    });
    each_cell<kQuads, 1>([&](int i, int) XPU_LLM_INLINE_LAMBDA {
      const int q = run * kQuads + i;
      Codes codes[Tiles];
      each_cell<Tokens, Tiles>([&](int t, int r) XPU_LLM_INLINE_LAMBDA {
        if (t == 0) codes[r] = tile_at(r).quad(q);
        add_nibble_products(sums[t][r], codes[r], x.row(t)->codes + 4 * q);
      });
    });
    each_cell<Tokens, Tiles>([&](int t, int r) XPU_LLM_INLINE_LAMBDA {
      const Ints dot = times_step(sums[t][r], words[r].steps, byte + run % K::kParts);
      dots[t][r] = run > 0 && !K::kIsWide ? dots[t][r] + dot : dot;
      if (K::kIsWide || run == K::kRuns - 1)
        totals[t][r] = mul_add(to_floats(dots[t][r], 0), splat(x.row(t)->scale), totals[t][r]);
    });
  });
}

// Calls body(block, words, byte) for each of a super-block's `count` blocks.
template <class K, int Tiles, int Tokens, class Start, class Body>
XPU_LLM_INLINE void each_block(Start start, int count, Body body) {
  constexpr int kGroup = std::decay_t<decltype(start(0))>::kGroup;
  for (int group = 0; group < count; group += kGroup) {
    StepWords words[Tiles];
    XPU_LLM_UNROLL
    for (int r = 0; r < Tiles; ++r) words[r] = start(r).later(group).words();
    if constexpr (Tokens == 1 || kGroup == 1) {
      XPU_LLM_UNROLL
      for (int b = 0; b < kGroup; ++b)
        if (group + b < count) body(group + b, words, b * K::kParts);
    } else {
      // Unrolled, this would overflow the cache of decoded instructions.
      for (int b = group; b < smaller(count, group + kGroup); ++b) {
        body(b, words, 0);
        for (StepWords& each : words)
          each = {each.steps >> 8 * K::kParts, each.minimums >> 8 * K::kParts};
      }
    }
  }
}

// out[t] += tiles . x[t], from the start of a super-block on.
template <class K, int Tiles, int Tokens, class Source, bool Near>
XPU_LLM_NOINLINE void add_stepped_products(Source tiles, size_t blocks,
                                           Matrix<const typename K::InputBlock> x,
                                           Floats* __restrict out,
                                           Prefetcher<Near>& shared_prefetcher) {
  using Start = decltype(K::stepped(tiles.at(0, 0)));
  Prefetcher<Near> prefetcher = shared_prefetcher;
  for (size_t first = 0; first < blocks; first += kSuperBlock) {
    const auto start = [&](int r) -> Start { return K::stepped(tiles.at(r, first)); };
    const int count = static_cast<int>(smaller<size_t>(kSuperBlock, blocks - first));
    Floats totals[Tokens][Tiles];
    const auto add_totals = [&](auto scale_of, auto add_block) XPU_LLM_INLINE_LAMBDA {
      each_cell<Tokens, Tiles>([&](int t, int r) { totals[t][r] = splat(0); });
      each_block<K, Tiles, Tokens>(start, count, add_block);
      each_cell<Tokens, Tiles>([&](int t, int r) XPU_LLM_INLINE_LAMBDA {
        out[t * kTilesAtOnce + r] = mul_add(totals[t][r], scale_of(r), out[t * kTilesAtOnce + r]);
      });
    };
    add_totals([&](int r) { return start(r).scale(); },
               [&](int b, const StepWords* words, int byte) XPU_LLM_INLINE_LAMBDA {
                 prefetcher.step();
                 const auto tile_at = [&](int r) -> Start { return start(r).later(b); };
                 add_stepped_block<K>(tile_at, words, byte, x.at(0, first + b), totals);
               });
    // In a pass of their own, whose totals stay in registers.
    if constexpr (K::kHasMinimum) {
      add_totals([&](int r) { return start(r).minimum_scale(); },
                 [&](int b, const StepWords* words, int byte) XPU_LLM_INLINE_LAMBDA {
                   each_cell<Tokens, Tiles>([&](int t, int r) XPU_LLM_INLINE_LAMBDA {
                     totals[t][r] = K::add_minimums(words[r].minimums, byte, x.row(t)[first + b],
                                                    totals[t][r]);
                   });
                 });
    }
  }
  shared_prefetcher = prefetcher;
}

}  // namespace
}  // namespace xpu_llm
