// The quantized formats, for CPU and SYCL kernels alike. docs/checkpoint-format.md has the layouts.
//
// A format is a row of the table in ops.h. The decoders take a Reader, which holds the address
// of a header or a block, and gives the values of one row or of all 16 at once:
//   word(at), half(at), single(at)   the 32-bit integer, float16 or float32 in the run at `at`
//   number(word, plus)               word + plus, as a float
//   look_up(word, table)             each byte replaced by its entry among 16
#pragma once

#include <type_traits>

#include "compiler.h"
#include "scalars.h"

namespace xpu_llm {

// src/xpu_llm/quant/scalings.py says what each one computes.
enum class Scaling { symmetric, affine, zero_point, super_affine, super_symmetric, wide };

// A code is the level plus a zero point.
struct Integers {};

// A code is an index. The entries have 128 added, like the codes of an 8-bit format.
template <int... Levels>
struct Table {
  static constexpr uint8_t kEntries[16] = {(Levels + 128)...};
};

constexpr int kWordRun = kTileRows * 4;
constexpr int kHalfRun = kTileRows * 2;

// A row of tiles is made of spans: a header, if there is one, and then up to kSpan blocks.
template <int Bits, Scaling S, class L = Integers>
struct Tile {
  using Levels = L;
  static constexpr bool kIsFloat = S == Scaling::wide;
  static constexpr bool kIsTable = !kIsFloat && !std::is_same_v<L, Integers>;
  static constexpr bool kHasMinimum =
      S == Scaling::affine || S == Scaling::zero_point || S == Scaling::super_affine;
  static constexpr int kWords = Bits;
  // Of the unsigned values that quad() gives, and what they have beyond the level.
  static constexpr int kBits = kIsTable ? 8 : Bits;
  static constexpr int kZero = kHasMinimum ? 0 : 1 << (kBits - 1);
  // Parts of a block that have a scale of their own.
  static constexpr int kParts = S == Scaling::super_symmetric ? 2 : 1;

  static constexpr int kHeaderBytes = S == Scaling::super_affine      ? 2 * kHalfRun + 3 * kWordRun
                                      : S == Scaling::super_symmetric ? kHalfRun + 4 * kWordRun
                                      : S == Scaling::zero_point || kIsFloat ? kWordRun
                                                                             : 0;
  static constexpr int kSpan = kHeaderBytes == 0 ? 1 : kIsFloat ? 4 : 8;
  static constexpr int kCodeBytes = kWords * kWordRun;
  static constexpr int kBlockBytes =
      kCodeBytes + (S == Scaling::affine                                  ? 2 * kHalfRun
                    : S == Scaling::symmetric || S == Scaling::zero_point ? kHalfRun
                                                                          : 0);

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

  // A byte for each of inputs 4q to 4q + 3. word_at(i) is the block's i-th word of codes.
  template <class Reader, class WordAt>
  static XPU_LLM_INLINE auto quad(WordAt word_at, int q) {
    if constexpr (Bits == 8) {
      return word_at(q);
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

  // `index` is the block's place in its span.
  template <class Reader>
  static XPU_LLM_INLINE auto scale(Reader header, Reader block, int index, int part) {
    if constexpr (kIsFloat) {
      return header.single(0);
    } else if constexpr (S == Scaling::super_affine) {
      return header.half(0) * Reader::number(from_byte(header, 2 * kHalfRun, index) & 63u, 0);
    } else if constexpr (S == Scaling::super_symmetric) {
      const auto steps = from_byte(header, kHalfRun, 2 * index + part) & 255u;
      return header.half(0) * Reader::number(steps, -128);
    } else {
      return block.half(kCodeBytes);
    }
  }

  // Where only its magnitude is stored, the minimum is the negative of what minimum() gives.
  static constexpr float kMinimumSign = S == Scaling::affine ? 1.0f : -1.0f;

  template <class Reader>
  static XPU_LLM_INLINE auto minimum(Reader header, Reader block, int index) {
    if constexpr (S == Scaling::affine) {
      return block.half(kCodeBytes + kHalfRun);
    } else if constexpr (S == Scaling::zero_point) {
      return block.half(kCodeBytes) * Reader::number((header.word(0) >> 4 * index) & 15u, 0);
    } else {
      const auto low = (header.word(2 * kHalfRun + 2 * kWordRun) >> 4 * index) & 15u;
      const auto high = (from_byte(header, 2 * kHalfRun, index) >> 2) & 48u;
      return header.half(kHalfRun) * Reader::number(low | high, 0);
    }
  }

 private:
  // A word whose low byte is byte `index` of a row's words from `at` on.
  template <class Reader>
  static XPU_LLM_INLINE auto from_byte(Reader reader, int at, unsigned index) {
    return reader.word(at + index / 4 * kWordRun) >> 8 * (index % 4);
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
  XPU_LLM_INLINE float half(int at) const { return to_float(get<Half>(at)); }
  XPU_LLM_INLINE float single(int at) const { return get<float>(at); }
  template <class Fp8>
  static XPU_LLM_INLINE float value(Fp8 code) {
    return to_float(code);
  }
  static XPU_LLM_INLINE float number(uint32_t word, int plus) {
    return static_cast<float>(static_cast<int32_t>(word) + plus);
  }

  // A GPU has no byte shuffle. But an entry is a polynomial in its index's four bits, with XOR for
  // sums and AND for products, and that can be evaluated on four bytes at once.
  template <int... Levels>
  static XPU_LLM_INLINE uint32_t look_up(uint32_t indices, Table<Levels...>) {
    uint32_t masks[4];
    XPU_LLM_UNROLL
    for (int bit = 0; bit < 4; ++bit) {
      const uint32_t ones = indices >> bit & 0x01010101;
      masks[bit] = (ones << 8) - ones;
    }
    return polynomial<Table<Levels...>, 0, 3>(masks);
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

// The weights of one row at inputs 4q to 4q + 3 of a block.
template <class Tile, class Reader = RowReader>
static XPU_LLM_INLINE void decode_quad(const uint8_t* tiles, int lane, uint32_t block, int q,
                                       float* out) {
  const Reader header(tiles + Tile::header_at(block), lane);
  const Reader body(tiles + Tile::block_at(block), lane);
  const int index = block % Tile::kSpan;
  const uint32_t codes =
      Tile::template quad<Reader>([&](int i) { return body.word(i * kWordRun); }, q);
  const float scale = Tile::scale(header, body, index, q * Tile::kParts / 8);
  XPU_LLM_UNROLL
  for (int i = 0; i < 4; ++i) {
    const uint8_t code = static_cast<uint8_t>(codes >> 8 * i);
    if constexpr (Tile::kIsFloat) {
      out[i] = scale * Reader::value(typename Tile::Levels{code});
    } else {
      out[i] = scale * Reader::number(code, -Tile::kZero);
    }
    if constexpr (Tile::kHasMinimum)
      out[i] += Tile::kMinimumSign * Tile::minimum(header, body, index);
  }
}

using Nf4 = Table<-127, -88, -67, -50, -36, -23, -12, 0, 10, 20, 31, 43, 56, 71, 92, 127>;
using Fp4 = Table<0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12>;
using Iq4Nl = Table<-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113>;

}  // namespace xpu_llm
