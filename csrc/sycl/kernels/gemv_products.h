// What differs between formats in the GEMV: the form of the staged input, and one step's product.
// A lane owns one row of the tile, so the input is the same for all lanes and no sum crosses them.
//
// A step is kStep neighbouring blocks, which share their header's loads. More tokens leave
// registers for fewer. Past the end of a row, a step reads the last block again, and the staged
// input is zero.
#pragma once

#include "sycl/kernels/gemv_loads.h"

namespace xpu_llm {

// Four neighbouring lanes stage a block, each this many of its values.
constexpr int kStagedRun = kBlock / 4;

template <class Tile>
struct QuantizedProduct {
  // Blocks of input in local memory at a time, over all tokens: 10 KB leaves a core fully occupied.
  static constexpr int kStaged = 256;
  static constexpr bool kRounds = true;
  template <int Tokens>
  static constexpr int kStep = larger(1, (Tile::kWords == 8 ? 2 : 4) / ceil_div(Tokens, 2));
  static constexpr int kCodeBytes = Tile::kCodeBytes;

  struct Staged {
    sycl::vec<uint32_t, 4> codes[kStaged][2];
    // The scale's bits. Then, for each part, the bits of what the minimum multiplies, or else what
    // the zero point adds to its integer dot product.
    sycl::vec<int32_t, 2 * Tile::kParts> terms[kStaged];
  };

  static XPU_LLM_INLINE float scale_at(const Staged& staged, int index) {
    return sycl::bit_cast<float>(staged.terms[index][0]);
  }

  // What rounding leaves of x, or zeros unless its block's scale is above `limit`. All lanes call
  // this together.
  static XPU_LLM_INLINE Pack<float, kStagedRun> remainder(const Item& item,
                                                          Pack<float, kStagedRun> x, float limit) {
    const float largest = largest_in_block(item, x), scale = largest * (1.0f / 127);
    const float inverse = largest > kTiny ? 127.0f / largest : 0.0f;
    XPU_LLM_UNROLL
    for (float& value : x.at) {
      const float code = sycl::fma(value, inverse, kRounder) - kRounder;
      value = scale > limit ? sycl::fma(code, -scale, value) : 0.0f;
    }
    return x;
  }

  // All lanes call this together.
  static XPU_LLM_INLINE void stage(const Item& item, Staged& staged, int index,
                                   const Pack<float, kStagedRun>& x) {
    const float largest = largest_in_block(item, x);
    const float inverse = largest > kTiny ? 127.0f / largest : 0.0f;

    sycl::vec<uint32_t, 2> words(0);
    XPU_LLM_UNROLL
    for (int i = 0; i < kStagedRun; ++i) {
      const uint32_t code = bits_of(sycl::fma(x.at[i], inverse, kRounder)) & 0xFF;
      words[i / 4] |= code << 8 * (i % 4);
    }
    const int32_t own = dot(0x01010101, words[0], dot(0x01010101, words[1], 0));
    const int32_t half = own + sycl::permute_group_by_xor(item.sub, own, 1);
    const int32_t other_half = sycl::permute_group_by_xor(item.sub, half, 2);
    const int quarter = item.lane % 4;
    reinterpret_cast<sycl::vec<uint32_t, 2>*>(staged.codes[index])[quarter] = words;
    if (quarter != 0) return;
    const float scale = largest * (1.0f / 127);
    const int32_t scale_bits = sycl::bit_cast<int32_t>(scale);
    const auto term = [&](int32_t sum) {
      const float total = Tile::kMinimumSign * scale * static_cast<float>(sum);
      return Tile::kHasMinimum ? sycl::bit_cast<int32_t>(total) : -Tile::kZero * sum;
    };
    if constexpr (Tile::kParts == 1) {
      staged.terms[index] = {scale_bits, term(half + other_half)};
    } else {
      staged.terms[index] = {scale_bits, term(half), term(other_half), 0};
    }
  }

  template <int Tokens>
  static XPU_LLM_INLINE void prefetch(const Item& item, const uint8_t* row, uint32_t first,
                                      RowShape shape) {
    prefetch_tiles<Tile, kStep<Tokens>>(item, row, first, shape);
  }

  template <int Tokens>
  static XPU_LLM_INLINE void add_step(const Item& item, const uint8_t* row, uint32_t first,
                                      RowShape shape, const Staged& staged, int index,
                                      float (&sums)[Tokens]) {
    Block blocks[kStep<Tokens>];
    XPU_LLM_UNROLL
    for (int i = 0; i < kStep<Tokens>; ++i) {
      const StoredTile<Tile> tile(item, row, first, i, shape.last_block());
      blocks[i].words = tile.read_words();
      XPU_LLM_UNROLL
      for (int part = 0; part < Tile::kParts; ++part) {
        blocks[i].scales[part] = tile.scale(part);
        if constexpr (Tile::kHasMinimum) blocks[i].minimums[part] = tile.minimum(part);
      }
    }
    XPU_LLM_UNROLL
    for (int i = 0; i < kStep<Tokens>; ++i) add_block(blocks[i], staged, index + i * Tokens, sums);
  }

 private:
  struct Block {
    typename StoredTile<Tile>::Words words;
    float scales[Tile::kParts];
    float minimums[Tile::kParts];
  };

  template <int Tokens>
  static XPU_LLM_INLINE void add_block(const Block& block, const Staged& staged, int index,
                                       float (&sums)[Tokens]) {
    constexpr int kQuads = kBlock / 4 / Tile::kParts;
    uint32_t quads[kBlock / 4];
    StoredTile<Tile>::unpack(block.words, quads);
    XPU_LLM_UNROLL
    for (int t = 0; t < Tokens; ++t) {
      const auto terms = staged.terms[index + t];
      const sycl::vec<uint32_t, 4> x[] = {staged.codes[index + t][0], staged.codes[index + t][1]};
      XPU_LLM_UNROLL
      for (int part = 0; part < Tile::kParts; ++part) {
        int32_t sum = Tile::kHasMinimum ? 0 : terms[1 + part];
        XPU_LLM_UNROLL
        for (int q = part * kQuads; q < (part + 1) * kQuads; ++q)
          sum = dot(quads[q], x[q / 4][q % 4], sum);
        sums[t] = sycl::fma(static_cast<float>(sum),
                            block.scales[part] * sycl::bit_cast<float>(terms[0]), sums[t]);
        if constexpr (Tile::kHasMinimum)
          sums[t] =
              sycl::fma(block.minimums[part], sycl::bit_cast<float>(terms[1 + part]), sums[t]);
      }
    }
  }

  // Adding 1.5 * 2^23 rounds to nearest even, and leaves the integer in the low bits.
  static constexpr float kRounder = 12582912.0f;

  static XPU_LLM_INLINE float largest_in_block(const Item& item, const Pack<float, kStagedRun>& x) {
    uint32_t bits = 0;
    XPU_LLM_UNROLL
    for (int i = 0; i < kStagedRun; ++i) bits = sycl::max(bits, magnitude_bits(x.at[i]));
    bits = sycl::max(bits, sycl::permute_group_by_xor(item.sub, bits, 1));
    return from_bits(sycl::max(bits, sycl::permute_group_by_xor(item.sub, bits, 2)));
  }

  // Four unsigned codes by four signed ones: one dp4a. With sycl::ext::oneapi::dot_acc, twelve
  // more instructions take both words apart and put them together again.
  static XPU_LLM_INLINE int32_t dot(uint32_t codes, uint32_t x, int32_t sum) {
    using Codes = uint8_t __attribute__((ext_vector_type(4)));
    using Inputs = int8_t __attribute__((ext_vector_type(4)));
    using Ints = int32_t __attribute__((ext_vector_type(4)));
    const Ints products = __builtin_convertvector(__builtin_bit_cast(Codes, codes), Ints) *
                          __builtin_convertvector(__builtin_bit_cast(Inputs, x), Ints);
    return products[0] + products[1] + products[2] + products[3] + sum;
  }
};

struct FloatInput {
  static constexpr int kStaged = 128;
  static constexpr bool kRounds = false;
  static constexpr int kRunsInBlock = kBlock / kStagedRun;

  struct Staged {
    Pack<float, kStagedRun> runs[kStaged][kRunsInBlock];
  };

  template <int N>
  static XPU_LLM_INLINE void stage(const Item& item, Staged& staged, int index,
                                   const Pack<float, N>& x) {
    reinterpret_cast<Pack<float, N>*>(staged.runs[index])[item.lane % (kBlock / N)] = x;
  }

 protected:
  template <int Tokens>
  static XPU_LLM_INLINE void add_run(const Pack<float, kStagedRun>& w, const Staged& staged,
                                     int index, int run, float (&sums)[Tokens]) {
    XPU_LLM_UNROLL
    for (int t = 0; t < Tokens; ++t) {
      const auto x = load_aligned<kStagedRun>(staged.runs[index + t][run].at);
      XPU_LLM_UNROLL
      for (int i = 0; i < kStagedRun; ++i) sums[t] = sycl::fma(w.at[i], x.at[i], sums[t]);
    }
  }
};

template <class T>
struct FloatProduct : FloatInput {
  template <int Tokens>
  static constexpr int kStep = 1;
  static constexpr int kCodeBytes = kSubGroup * kBlock * sizeof(T);

  template <int Tokens>
  static XPU_LLM_INLINE void prefetch(const Item&, const T* row, uint32_t block, RowShape shape) {
    if (!shape.aligned) return;
    XPU_LLM_UNROLL
    for (uint32_t i = 0; i < kBlock; i += kCacheLine / sizeof(T))
      prefetch_line(row + smaller<uint32_t>(block * kBlock + i, shape.width - kStagedRun));
  }

  template <int Tokens>
  static XPU_LLM_INLINE void add_step(const Item&, const T* row, uint32_t block, RowShape shape,
                                      const Staged& staged, int index, float (&sums)[Tokens]) {
    const uint32_t first = block * kBlock;
    const int columns = smaller<int>(kBlock, shape.width - first);
    if (shape.aligned) {
      XPU_LLM_NO_UNROLL
      for (int run = 0; run * kStagedRun < columns; ++run)
        add_run(load_aligned<kStagedRun>(row + (first + run * kStagedRun)), staged, index, run,
                sums);
      return;
    }
    // One at a time, so that there is one address and not eight.
    XPU_LLM_NO_UNROLL
    for (uint32_t i = 0; i < static_cast<uint32_t>(columns); ++i) {
      const float w = widen(row[row_offset(first + i, shape.stride)]);
      XPU_LLM_UNROLL
      for (int t = 0; t < Tokens; ++t)
        sums[t] = sycl::fma(w, staged.runs[index + t][i / kStagedRun].at[i % kStagedRun], sums[t]);
    }
  }
};

template <class Tile>
struct Fp8Product : FloatInput {
  template <int Tokens>
  static constexpr int kStep = Tokens == 1 ? 2 : 1;
  static constexpr int kCodeBytes = Tile::kCodeBytes;

  template <int Tokens>
  static XPU_LLM_INLINE void prefetch(const Item& item, const uint8_t* row, uint32_t first,
                                      RowShape shape) {
    prefetch_tiles<Tile, kStep<Tokens>>(item, row, first, shape);
  }

  template <int Tokens>
  static XPU_LLM_INLINE void add_step(const Item& item, const uint8_t* row, uint32_t first,
                                      RowShape shape, const Staged& staged, int index,
                                      float (&sums)[Tokens]) {
    const StoredTile<Tile> tile(item, row, first);
    const float scale = tile.scale(0) * kGain<Fp8>;
    // One token scales its sum. More have no registers for that, and scale the weights.
    if constexpr (Tokens == 1) {
      typename StoredTile<Tile>::Words words[kStep<1>];
      XPU_LLM_UNROLL
      for (int i = 0; i < kStep<1>; ++i)
        words[i] = StoredTile<Tile>(item, row, first, i, shape.last_block()).read_words();
      float unscaled[1] = {};
      XPU_LLM_UNROLL
      for (int i = 0; i < kStep<1>; ++i) {
        XPU_LLM_UNROLL
        for (int run = 0; run < kRunsInBlock; ++run)
          add_run(widened(words[i].at[2 * run], words[i].at[2 * run + 1]), staged, index + i, run,
                  unscaled);
      }
      sums[0] = sycl::fma(unscaled[0], scale, sums[0]);
    } else {
      XPU_LLM_NO_UNROLL
      for (int run = 0; run < kRunsInBlock; ++run) {
        sycl::vec<uint32_t, 2> words;
        tile.at.block.template read<uint32_t>(2 * run * kWordRun, words);
        Pack<float, kStagedRun> w = widened(words[0], words[1]);
        XPU_LLM_UNROLL
        for (float& each : w.at) each *= scale;
        add_run(w, staged, index, run, sums);
      }
    }
  }

 private:
  using Fp8 = typename Tile::Levels;

  // As widen() does, but in 16-bit arithmetic, whose results convert to float with no further move.
  static XPU_LLM_INLINE Pack<float, kStagedRun> widened(uint32_t low, uint32_t high) {
    using Pairs = int16_t __attribute__((ext_vector_type(2)));
    Pack<float, kStagedRun> w;
    XPU_LLM_UNROLL
    for (int i = 0; i < kStagedRun; ++i) {
      const int16_t pair = __builtin_bit_cast(Pairs, i < 4 ? low : high)[i / 2 % 2];
      const int16_t top = i % 2 ? pair : static_cast<uint16_t>(pair) << 8;
      w.at[i] = half_to_float(std::is_same_v<Fp8, E5m2> ? top & 0xFF00 : top >> 1 & 0xBF80);
    }
    return w;
  }
};

template <class Weight>
struct ProductFor {
  using Type = FloatProduct<Weight>;
};
template <int Bits, class S, class Levels>
struct ProductFor<Tile<Bits, S, Levels>> {
  using Format = Tile<Bits, S, Levels>;
  using Type = std::conditional_t<Format::kIsFloat, Fp8Product<Format>, QuantizedProduct<Format>>;
};

}  // namespace xpu_llm
