// The levels of ggml's IQ2 and IQ3 types. An index picks an entry of a grid, which holds the
// magnitudes of 8 or 4 neighbouring weights, and each weight has a sign.
#pragma once

#include "grid_entries.h"
#include "scalings.h"

namespace xpu_llm {

// The quads of 8 neighbouring inputs.
template <class Word>
struct Octet {
  Word first, second;
};

// With a byte for each weight.
template <class Source>
struct GridEntries {
  using Entry = std::conditional_t<Source::kWidth == 8, uint64_t, uint32_t>;
  static constexpr int kSize = sizeof Source::kDigits / sizeof Source::kDigits[0];

  constexpr GridEntries() {
    constexpr int kDigitBits = 16 / Source::kWidth;
    for (int i = 0; i < kSize; ++i) {
      for (int j = 0; j < Source::kWidth; ++j) {
        const int digit = Source::kDigits[i] >> kDigitBits * j & ((1 << kDigitBits) - 1);
        at[i] |= Entry{Source::kMagnitudes[digit]} << 8 * j;
      }
    }
  }

  Entry at[kSize] = {};
};

struct AnyGrid {};

// A block is a word of indices for each 4 of them, and a word of signs. The indices' bits above the
// eighth are in the top nibble of that word, or else in a further word.
template <class Source, bool HasParity>
struct Grid : AnyGrid {
  static constexpr int kWidth = Source::kWidth;
  static constexpr int kSize = GridEntries<Source>::kSize;
  static constexpr int kHighBits = kSize / 512;
  static constexpr int kBits = Source::kMagnitudes[kWidth == 8 ? 2 : 7] < 16 ? 5 : 7;
  static constexpr int kFurtherWords = kHighBits > 0 && !HasParity;

  template <class Reader, class WordAt>
  static XPU_LLM_INLINE auto octet(WordAt word_at, int o) {
    Octet<decltype(word_at(0))> magnitudes;
    if constexpr (kWidth == 8) {
      magnitudes = Reader::gather(kEntries.at, index(word_at, o));
    } else {
      magnitudes = {Reader::gather(kEntries.at, index(word_at, 2 * o)),
                    Reader::gather(kEntries.at, index(word_at, 2 * o + 1))};
    }
    const auto all = signs(word_at(kSignWord));
    constexpr int kZero = 1 << (kBits - 1);
    return decltype(magnitudes){Reader::with_signs(magnitudes.first, all, o, kZero),
                                Reader::with_signs(magnitudes.second, all, o + 4, kZero)};
  }

 private:
  static constexpr int kSignWord = 8 / kWidth;
  static constexpr GridEntries<Source> kEntries{};

  template <class WordAt>
  static XPU_LLM_INLINE auto index(WordAt word_at, int i) {
    const auto low = (word_at(i / 4) >> 8 * (i % 4)) & 255u;
    if constexpr (kHighBits == 0) {
      return low;
    } else {
      const auto high = HasParity ? word_at(kSignWord) >> (20 + i)
                                  : word_at(kSignWord + 1) << (8 - kHighBits * i);
      return low | (high & (kSize - 256u));
    }
  }

  // Under parity, each octet has an even number of minus signs, so its last sign is not stored.
  // What the top nibble holds instead cancels out here.
  template <class Word>
  static XPU_LLM_INLINE Word signs(Word stored) {
    if constexpr (HasParity) {
      Word sums = stored ^ stored << 16;
      sums = sums ^ sums << 8;
      return stored ^ ((sums ^ sums << 4) & 0xF0000000u);
    } else {
      return stored;
    }
  }
};

using Iq2Xxs = Grid<Iq2XxsEntries, true>;
using Iq2Xs = Grid<Iq2XsEntries, true>;
using Iq2S = Grid<Iq2SEntries, false>;
using Iq3Xxs = Grid<Iq3XxsEntries, true>;
using Iq3S = Grid<Iq3SEntries, false>;

}  // namespace xpu_llm
