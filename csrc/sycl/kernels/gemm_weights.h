// What differs between formats in the GEMM: how a block of weights is read, and multiplied.
#pragma once

#include "sycl/kernels/dpas.h"
#include "sycl/kernels/table_lookup.h"

namespace xpu_llm {

// Reads Lanes of a tile's rows with block loads. All lanes call it together.
struct RunReader : LaneReader {
  XPU_LLM_INLINE RunReader(const Item& item, const uint8_t* bytes, int first_row)
      : LaneReader(bytes, first_row), sub(item.sub) {}

  template <class T>
  XPU_LLM_INLINE T read(int at) const {
    return block_read<T, 1>(sub, bytes + at + lane * sizeof(T))[0];
  }
  XPU_LLM_INLINE uint32_t word(int at) const { return read<uint32_t>(at); }
  XPU_LLM_INLINE uint32_t short_word(int at) const { return read<uint16_t>(at); }
  XPU_LLM_INLINE float half(int at) const { return half_to_float(read<uint16_t>(at)); }
  XPU_LLM_INLINE float single(int at) const { return from_bits(word(at)); }

  sycl::sub_group sub;
};

// kGemmColumns * Lanes rows of a weight. Those past the last repeat earlier ones.
//
// No weight is rounded. A code becomes a float16 by bit operations alone, in the mantissa of a
// power of two. That power and the zero point are taken off each block's product, which is then
// scaled.
template <class Tile, int Lanes>
class TileOperands {
  static constexpr int kPerTile = kTileRows / Lanes;
  static constexpr int kTiles = kGemmColumns / kPerTile;
  static constexpr int kSteps = kBlock / kDpasDepth / Tile::kParts;
  static constexpr float kExcess = (1 << Tile::kBits) + Tile::kZero;
  using Unit = Dpas<Lanes, Half>;
  using C = typename Unit::C;

  // The codes in bytes `odd` and `odd + 2`.
  static XPU_LLM_INLINE int halves_of(uint32_t codes, int odd) {
    const auto moved = [&](int to) {
      return to >= 8 * odd ? codes << (to - 8 * odd) : codes >> (8 * odd - to);
    };
    if constexpr (std::is_same_v<typename Tile::Levels, E5m2>) {
      return moved(8) & 0xFF00FF00;
    } else if constexpr (std::is_same_v<typename Tile::Levels, E4m3>) {
      return (moved(7) & 0x3F803F80) | (moved(8) & 0x80008000);
    } else {
      constexpr int kSpare = 10 - Tile::kBits;
      constexpr uint32_t kMask = 0x3FF >> kSpare << kSpare, kPower = (15 + Tile::kBits) << 10;
      return (moved(kSpare) & kMask * 0x10001) | kPower * 0x10001;
    }
  }

 public:
  struct Block {
    // For each part that has a scale.
    typename Unit::B operands[kGemmColumns][Tile::kParts][kSteps];
    float scales[kGemmColumns][Tile::kParts];
    float minimums[kGemmColumns][Tile::kParts];
    float less_excess;

    XPU_LLM_INLINE void add(const Item& item, const StagedBlock& input,
                            C (&sums)[kGemmColumns]) const {
      XPU_LLM_UNROLL
      for (int part = 0; part < Tile::kParts; ++part) {
        const C totals = *reinterpret_cast<const C*>(input.sums[Tile::kParts == 1 ? 2 : part]);
        const C start = Tile::kIsFloat || Tile::kHasMinimum ? C(0) : totals * less_excess;
        typename Unit::A x[kSteps];
        XPU_LLM_UNROLL
        for (int step = 0; step < kSteps; ++step)
          x[step] = Unit::read_a(item.sub, input.pairs[part + step]);
        // Two columns at a time, which is all that the registers hold.
        XPU_LLM_UNROLL
        for (int first = 0; first < kGemmColumns; first += 2) {
          C products[2] = {start, start};
          XPU_LLM_UNROLL
          for (int i = 0; i < 2 * kSteps; ++i)
            products[i % 2] = Unit::multiply(item.sub, x[i / 2],
                                             operands[first + i % 2][part][i / 2], products[i % 2]);
          XPU_LLM_UNROLL
          for (int i = 0; i < 2 * kDpasRows; ++i) {
            const int c = first + i / kDpasRows, m = i % kDpasRows;
            float sum = sycl::fma(float{products[c % 2][m]}, scales[c][part], float{sums[c][m]});
            if constexpr (Tile::kHasMinimum)
              sum = sycl::fma(float{totals[m]}, minimums[c][part], sum);
            sums[c][m] = sum;
          }
        }
      }
    }
  };

  XPU_LLM_INLINE TileOperands(const Item& item, const uint8_t* weight, int first_row, int rows,
                              int width)
      : item_(item), less_excess_(from_bits(bits_of(-kExcess) + item.unhoisted_lane() / Lanes)) {
    XPU_LLM_UNROLL
    for (int t = 0; t < kTiles; ++t)
      tiles_[t] = row_start<Tile>(weight, smaller(first_row + t * kTileRows, rows - 1), width);
  }

  XPU_LLM_INLINE Block read(uint32_t block) const {
    Block out;
    out.less_excess = less_excess_;
    XPU_LLM_UNROLL
    for (int t = 0; t < kTiles; ++t) {
      constexpr int kTogether = Tile::kCodeWords / 4 * 4;
      const uint8_t* codes = tiles_[t] + Tile::block_at(block);
      Pack<uint32_t, Tile::kWords> words[kPerTile];
      XPU_LLM_UNROLL
      for (int first = 0; first < kTogether; first += 4) {
        const auto runs = block_read<uint32_t, 4 * kPerTile>(item_.sub, codes + first * kWordRun);
        XPU_LLM_UNROLL
        for (int i = 0; i < 4 * kPerTile; ++i)
          words[i % kPerTile].at[first + i / kPerTile] = runs[i];
      }
      XPU_LLM_UNROLL
      for (int half = 0; half < kPerTile; ++half) {
        const BlockPlace<RunReader> at{{item_, tiles_[t] + Tile::header_at(block), half * Lanes},
                                       {item_, codes, half * Lanes},
                                       block % Tile::kSpan};
        const int c = t * kPerTile + half;
        XPU_LLM_UNROLL
        for (int i = kTogether; i < Tile::kWords; ++i) words[half].at[i] = Tile::word(at, i);
        uint32_t quads[kBlock / 4];
        unpack_block<Tile>(words[half], quads);
        XPU_LLM_UNROLL
        for (int q = 0; q < kBlock / 4; ++q) {
          auto& operand = out.operands[c][q / 4 / kSteps][q / 4 % kSteps];
          operand[q % 4 * 2] = halves_of(quads[q], 0);
          operand[q % 4 * 2 + 1] = halves_of(quads[q], 1);
        }
        XPU_LLM_UNROLL
        for (int i = 0; i < Tile::kParts; ++i) {
          out.scales[c][i] = Tile::scale(at, i) * kGain<typename Tile::Levels>;
          if constexpr (Tile::kHasMinimum)
            out.minimums[c][i] =
                sycl::fma(out.scales[c][i], -kExcess, Tile::kMinimumSign * Tile::minimum(at, i));
        }
      }
    }
    return out;
  }

 private:
  const Item& item_;
  // If the compiler knew that all lanes have the same, it would broadcast `start` for each product.
  const float less_excess_;
  const uint8_t* tiles_[kTiles];
};

// The same for row-major 16-bit floats, whose rows are whole blocks.
template <class T, int Lanes>
class FloatOperands {
  using Unit = Dpas<Lanes, T>;
  static constexpr int kSteps = kBlock / kDpasDepth;

 public:
  struct Block {
    typename Unit::B operands[kGemmColumns][kSteps];

    XPU_LLM_INLINE void add(const Item& item, const StagedBlock& input,
                            typename Unit::C (&sums)[kGemmColumns]) const {
      XPU_LLM_UNROLL
      for (int step = 0; step < kSteps; ++step) {
        const auto x = Unit::read_a(item.sub, input.pairs[step]);
        XPU_LLM_UNROLL
        for (int c = 0; c < kGemmColumns; ++c)
          sums[c] = Unit::multiply(item.sub, x, operands[c][step], sums[c]);
      }
    }
  };

  XPU_LLM_INLINE FloatOperands(const Item& item, const uint8_t* weight, int first_row, int rows,
                               int width) {
    XPU_LLM_UNROLL
    for (int c = 0; c < kGemmColumns; ++c)
      rows_[c] = row_start<T>(weight, smaller(first_row + c * Lanes + item.lane, rows - 1), width);
  }

  XPU_LLM_INLINE Block read(uint32_t block) const {
    Block out;
    XPU_LLM_UNROLL
    for (int c = 0; c < kGemmColumns; ++c) {
      const auto* runs = reinterpret_cast<const Simd<int, 4>*>(rows_[c] + block * kBlock);
      XPU_LLM_UNROLL
      for (int step = 0; step < kSteps; ++step)
        out.operands[c][step] = joined(runs[2 * step], runs[2 * step + 1]);
    }
    return out;
  }

 private:
  const T* rows_[kGemmColumns];
};

template <class Weight, int Lanes>
using WeightOperands =
    std::conditional_t<kIsTile<Weight>, TileOperands<Weight, Lanes>, FloatOperands<Weight, Lanes>>;

}  // namespace xpu_llm
