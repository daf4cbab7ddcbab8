// The quantized formats, for CPU and SYCL kernels alike. docs/checkpoint-format.md has the layouts.
//
// A format is a row of the table in ops.h. The decoders take a Reader, which holds the address
// of a header or a block, and gives the values of one row or of all 16 at once:
//   word(at), short_word(at)         the 32-bit or 16-bit integer in the run at `at`
//   half(at), single(at)             the float16 or float32 there
//   number(word, plus)               word + plus, as a float
//   with_bits(word, plus)            the float whose bits are word + plus
//   constant(value), least(a, b)     a float for each row, and the smaller of two
//   look_up(word, table)             each byte replaced by its entry among 16
//   gather(table, word)              that entry: a word, or an Octet of them if it has 64 bits
//   with_signs(word, signs, bit, z)  z plus each byte, or minus if that byte of `signs` has the bit
#pragma once

#include <type_traits>

#include "grids.h"
#include "rotation.h"
#include "scalings.h"

namespace xpu_llm {

// A code is the level plus a zero point.
struct Integers {};

template <int Bits>
struct Unpacks {
  static constexpr int kBits = Bits, kFurtherWords = 0;
};

struct AnyTable {};

// A code is an index. The entries have a zero point added, like the codes of integers.
template <int... Levels>
struct Table : AnyTable {
  static constexpr int kBits = ((-16 < Levels && Levels < 16) && ...) ? 5 : 8, kFurtherWords = 0;
  static constexpr uint8_t kEntries[16] = {(Levels + (1 << (kBits - 1)))...};
};

struct AnyTrellis : AnyTable {};

// A block's first word has bit 0 of each index, and bit 1 is the XOR of its two neighbours' bit 0.
// The other words have the rest. At 2 bits there is no bit 3, and the levels come twice.
template <int... Levels>
struct Trellis : AnyTrellis {
  static constexpr int kBits = 5, kFurtherWords = 0;
  static constexpr uint8_t kEntries[16] = {(Levels + 16)...};

  // For an index whose halves have changed places, which saves shifting them.
  struct Swapped {
#define XPU_LLM_COLUMN(i)                                                   \
  Trellis::kEntries[i], Trellis::kEntries[i + 4], Trellis::kEntries[i + 8], \
      Trellis::kEntries[i + 12]
    static constexpr uint8_t kEntries[16] = {XPU_LLM_COLUMN(0), XPU_LLM_COLUMN(1),
                                             XPU_LLM_COLUMN(2), XPU_LLM_COLUMN(3)};
#undef XPU_LLM_COLUMN
  };

  template <int Bits, class Reader, class WordAt>
  static XPU_LLM_INLINE auto quad(WordAt word_at, int q) {
    const int odd = q / 2 % 2;
    const auto path = word_at(0);
    const auto lower =
        odd ? (path >> 1) ^ ((path << 1) & 0xAAAAAAAAu) : path ^ ((path << 2) & 0xAAAAAAAAu);
    const auto upper = Bits == 2 && odd ? word_at(1) >> 1 : word_at(1 + (Bits - 2) * odd);
    const auto nibbles = ((lower ^ upper) & 0x33333333u) ^ (q < 4 ? upper : lower);
    const auto indices = (q % 2 ? nibbles >> 4 : nibbles) & 0x0F0F0F0Fu;
    return q < 4 ? Reader::look_up(indices, Trellis{}) : Reader::look_up(indices, Swapped{});
  }
};

// A row of tiles is made of spans: a header, if there is one, and then up to kSpan blocks.
template <int Bits, class S, class L = Integers>
struct Tile {
  using Scaling = S;
  using Levels = L;
  static constexpr bool kIsFloat = std::is_same_v<S, scalings::Wide>;
  static constexpr bool kIsTable = std::is_base_of_v<AnyTable, L>;
  static constexpr bool kIsGrid = std::is_base_of_v<AnyGrid, L>;
  static constexpr bool kIsTrellis = std::is_base_of_v<AnyTrellis, L>;
  static constexpr bool kIsRotated = S::kIsRotated;
  using Unpacked = std::conditional_t<kIsTable || kIsGrid, L, Unpacks<Bits>>;
  // The minimum is this times what minimum() gives, since most formats store only its magnitude.
  static constexpr float kMinimumSign = S::kMinimumSign;
  static constexpr bool kHasMinimum = kMinimumSign != 0;
  static constexpr int kCodeWords = Bits;
  // With what a grid takes from the header.
  static constexpr int kWords = Bits + Unpacked::kFurtherWords;
  // Of the unsigned values that quad() gives, and what they have beyond the level.
  static constexpr int kBits = Unpacked::kBits;
  static constexpr int kZero = kHasMinimum ? 0 : 1 << (kBits - 1);
  // Parts of a block that have a scale of their own.
  static constexpr int kParts = S::kParts;

  static constexpr int kHeaderBytes = S::kHeaderBytes;
  static constexpr int kSpan = S::kSpan;
  static constexpr int kCodeBytes = Bits * kWordRun;
  static constexpr int kBlockBytes = kCodeBytes + S::kTrailerBytes;

  // Offsets in a row of tiles. Index is 32 bits wide on a GPU.
  template <class Index>
  static constexpr Index header_at(Index block) {
    return block / kSpan * (kHeaderBytes + kSpan * kBlockBytes);
  }
  template <class Index>
  static constexpr Index block_at(Index block) {
    return (block / kSpan + 1) * kHeaderBytes + block * kBlockBytes;
  }
  template <class Index>
  static constexpr Index row_bytes(Index blocks) {
    return (blocks + kSpan - 1) / kSpan * kHeaderBytes + blocks * kBlockBytes;
  }

  // One of a block's kWords.
  template <class Reader>
  static XPU_LLM_INLINE auto word(BlockPlace<Reader> at, int i) {
    if constexpr (kWords > Bits) {
      if (i == Bits) return at.from_byte(kHeaderBytes - 2 * kWordRun, at.index);
    }
    return at.block.word(i * kWordRun);
  }

  // A byte for each of inputs 4q to 4q + 3. word_at(i) is the block's i-th word.
  template <class Reader, class WordAt>
  static XPU_LLM_INLINE auto quad(WordAt word_at, int q) {
    if constexpr (kIsGrid) {
      const auto both = L::template octet<Reader>(word_at, q / 2);
      return q % 2 ? both.second : both.first;
    } else if constexpr (kIsTrellis) {
      return L::template quad<Bits, Reader>(word_at, q);
    } else if constexpr (Bits == 8) {
      return word_at(q);
    } else if constexpr (Bits == 2) {
      return (word_at(q / 4) >> 2 * (q % 4)) & 0x03030303u;
    } else if constexpr (Bits == 3) {
      // The last two quads are in the top bits of the others' nibbles.
      const auto top = [&](int i) { return (word_at(i) & 0x88888888u) >> (3 - i); };
      const auto nibbles = q < 6 ? word_at(q / 2) : top(0) | top(1) | top(2);
      return (q % 2 ? nibbles >> 4 : nibbles) & 0x07070707u;
    } else {
      const auto low = (q % 2 ? word_at(q / 2) >> 4 : word_at(q / 2)) & 0x0F0F0F0Fu;
      if constexpr (kIsTable) {
        return Reader::look_up(low, L{});
      } else if constexpr (Bits == 4) {
        return low;
      } else {
        constexpr int kHigh = Bits - 4;
        const auto high = word_at(4 + q * kHigh / 8);
        const int place = q * kHigh % 8;
        return low | ((place > 4 ? high >> (place - 4) : high << (4 - place)) &
                      ((1u << kHigh) - 1) * 0x10101010u);
      }
    }
  }

  template <class Reader>
  static XPU_LLM_INLINE auto scale(BlockPlace<Reader> at, int part) {
    return S::scale(at, part, kCodeBytes);
  }
  template <class Reader>
  static XPU_LLM_INLINE auto minimum(BlockPlace<Reader> at, int part) {
    return S::minimum(at, part, kCodeBytes);
  }
};

// Reads one row.
struct RowReader {
  const uint8_t* bytes;
  int lane;

  XPU_LLM_INLINE RowReader(const uint8_t* bytes, int lane) : bytes(bytes), lane(lane) {}

  template <class T>
  XPU_LLM_INLINE T get(int at) const {
    return reinterpret_cast<const T*>(bytes + at)[lane];
  }
  XPU_LLM_INLINE uint32_t word(int at) const { return get<uint32_t>(at); }
  XPU_LLM_INLINE uint32_t short_word(int at) const { return get<uint16_t>(at); }
  XPU_LLM_INLINE float half(int at) const { return to_float(get<Half>(at)); }
  XPU_LLM_INLINE float single(int at) const { return get<float>(at); }
  template <class Fp8>
  static XPU_LLM_INLINE float value(Fp8 code) {
    return to_float(code);
  }
  static XPU_LLM_INLINE float number(uint32_t word, int plus) {
    return static_cast<float>(static_cast<int32_t>(word) + plus);
  }
  static XPU_LLM_INLINE float with_bits(uint32_t word, int plus) { return from_bits(word + plus); }
  static XPU_LLM_INLINE float constant(float value) { return value; }
  static XPU_LLM_INLINE float least(float a, float b) { return smaller(a, b); }
  static XPU_LLM_INLINE uint32_t gather(const uint32_t* table, uint32_t i) { return table[i]; }
  static XPU_LLM_INLINE Octet<uint32_t> gather(const uint64_t* table, uint32_t i) {
    return {static_cast<uint32_t>(table[i]), static_cast<uint32_t>(table[i] >> 32)};
  }
  static XPU_LLM_INLINE uint32_t with_signs(uint32_t word, uint32_t signs, int bit, int zero) {
    return signed_bytes(word, signs, bit, zero);
  }

  // A GPU has no byte shuffle. But an entry is a polynomial in its index's four bits, with XOR for
  // sums and AND for products, and that can be evaluated on four bytes at once.
  template <class L>
  static XPU_LLM_INLINE uint32_t look_up(uint32_t indices, L) {
    uint32_t masks[4];
    XPU_LLM_UNROLL
    for (int bit = 0; bit < 4; ++bit) {
      const uint32_t ones = indices >> bit & 0x01010101;
      masks[bit] = (ones << 8) - ones;
    }
    return polynomial<L, 0, 3>(masks);
  }

 private:
  template <class L>
  static constexpr uint32_t coefficient(int bits) {
    uint32_t sum = 0;
    for (int subset = 0; subset < 16; ++subset) sum ^= (subset & ~bits) ? 0 : L::kEntries[subset];
    return sum * 0x01010101;
  }

  // The terms whose bits above Bit are those of Bits, without those factors.
  template <class L, int Bits, int Bit>
  static XPU_LLM_INLINE uint32_t polynomial(const uint32_t* masks) {
    if constexpr (Bit < 0) {
      constexpr uint32_t kCoefficient = coefficient<L>(Bits);
      return kCoefficient;
    } else {
      return polynomial<L, Bits, Bit - 1>(masks) ^
             (polynomial<L, Bits | 1 << Bit, Bit - 1>(masks) & masks[Bit]);
    }
  }
};

template <class Tile, class Reader = RowReader>
static XPU_LLM_INLINE BlockPlace<Reader> place_of(const uint8_t* tiles, int lane, uint32_t block) {
  return {{tiles + Tile::header_at(block), lane},
          {tiles + Tile::block_at(block), lane},
          block % Tile::kSpan};
}

// The weights of one row at inputs 4q to 4q + 3 of a block.
template <class Tile, class Reader = RowReader>
static XPU_LLM_INLINE void decode_quad(const uint8_t* tiles, int lane, uint32_t block, int q,
                                       float* out) {
  static_assert(!Tile::kIsRotated);
  const BlockPlace<Reader> at = place_of<Tile, Reader>(tiles, lane, block);
  const auto word_at = [&](int i) { return Tile::word(at, i); };
  const int part = q * Tile::kParts / 8;
  if constexpr (std::is_same_v<typename Tile::Scaling, scalings::Absmax>) {
    const uint32_t codes = word_at(q / 2) >> 4 * (q % 2);
    const float absmax = scalings::Absmax::absmax(at, part, 0);
    XPU_LLM_UNROLL
    for (int i = 0; i < 4; ++i) out[i] = absmax * Tile::Levels::kFractions[codes >> 8 * i & 15];
  } else {
    const uint32_t codes = Tile::template quad<Reader>(word_at, q);
    const float scale = Tile::scale(at, part);
    XPU_LLM_UNROLL
    for (int i = 0; i < 4; ++i) {
      const uint8_t code = static_cast<uint8_t>(codes >> 8 * i);
      if constexpr (Tile::kIsFloat) {
        out[i] = scale * Reader::value(typename Tile::Levels{code});
      } else {
        out[i] = scale * Reader::number(code, -Tile::kZero);
      }
      if constexpr (Tile::kHasMinimum) out[i] += Tile::kMinimumSign * Tile::minimum(at, part);
    }
  }
}

using Nf4 = Table<-127, -88, -67, -50, -36, -23, -12, 0, 10, 20, 31, 43, 56, 71, 92, 127>;
// Products of integers take the entries, and decode_quad the floats that those were rounded from.
struct Nf4Fractions : Nf4 {
  static constexpr float kFractions[16] = {-1.0f,        -0.6961928f,  -0.52507305f,  -0.39491749f,
                                           -0.28444138f, -0.18477343f, -0.091050036f, 0.0f,
                                           0.0795803f,   0.1609302f,   0.2461123f,    0.33791524f,
                                           0.44070983f,  0.562617f,    0.72295684f,   1.0f};
};
using Fp4 = Table<0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12>;
using Tcq2 = Trellis<-15, -8, -5, -1, 1, 5, 8, 15, -15, -8, -5, -1, 1, 5, 8, 15>;
using Tcq3 = Trellis<-15, -11, -8, -7, -5, -4, -2, -1, 1, 2, 4, 5, 7, 9, 11, 15>;
using Iq4Nl = Table<-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113>;

}  // namespace xpu_llm
