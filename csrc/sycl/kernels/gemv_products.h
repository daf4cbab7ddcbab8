// What differs between formats in the GEMV: the form of the staged input, and one block's product.
// A lane owns one row of the tile, so the input is the same for all lanes and no sum crosses them.
#pragma once

#include "sycl/kernels/common.h"

namespace xpu_llm {

// Four neighbouring lanes stage a block, each this many of its values.
constexpr int kStagedRun = kBlock / 4;

// How a row of float weights lies in memory.
struct RowShape {
  int width;
  int stride;
  bool aligned;
};

// Reads each lane's row of a tile with block loads. All lanes call it together.
struct SubGroupReader : LaneReader {
  XPU_LLM_INLINE SubGroupReader(const Item& item, const uint8_t* bytes)
      : LaneReader(bytes, item.lane), sub(item.sub) {}

  // Element is the type of `out`, or of its elements.
  template <class Element, class Out>
  XPU_LLM_INLINE void read(int at, Out& out) const {
    namespace syclex = sycl::ext::oneapi::experimental;
    const syclex::properties block_read{syclex::data_placement_striped, syclex::contiguous_memory,
                                        syclex::full_group, syclex::alignment<16>};
    const auto global = sycl::address_space_cast<sycl::access::address_space::global_space,
                                                 sycl::access::decorated::yes>(
        reinterpret_cast<const Element*>(bytes + at));
    syclex::group_load(sub, global.get_decorated(), out, block_read);
  }
  XPU_LLM_INLINE uint32_t word(int at) const {
    uint32_t bits = 0;
    read<uint32_t>(at, bits);
    return bits;
  }
  XPU_LLM_INLINE float half(int at) const {
    uint16_t bits = 0;
    read<uint16_t>(at, bits);
    return half_to_float(bits);
  }
  XPU_LLM_INLINE float single(int at) const { return from_bits(word(at)); }

  sycl::sub_group sub;
};

// One block of a row of tiles.
template <class Tile>
struct StoredTile {
  XPU_LLM_INLINE StoredTile(const Item& item, const uint8_t* row, uint32_t block)
      : header(item, row + Tile::header_at(block)),
        body(item, row + Tile::block_at(block)),
        index(block % Tile::kSpan) {}

  XPU_LLM_INLINE void read_quads(uint32_t (&quads)[kBlock / 4]) const {
    constexpr int kTogether = Tile::kWords == 8 ? 8 : 4;
    sycl::vec<uint32_t, kTogether> together;
    body.read<uint32_t>(0, together);
    uint32_t words[Tile::kWords];
    XPU_LLM_UNROLL
    for (int i = 0; i < Tile::kWords; ++i)
      words[i] = i < kTogether ? together[i % kTogether] : body.word(i * kWordRun);
    XPU_LLM_UNROLL
    for (int q = 0; q < kBlock / 4; ++q)
      quads[q] = Tile::template quad<SubGroupReader>([&](int i) { return words[i]; }, q);
  }
  XPU_LLM_INLINE float scale(int part) const { return Tile::scale(header, body, index, part); }
  XPU_LLM_INLINE float minimum() const { return Tile::minimum(header, body, index); }

  SubGroupReader header, body;
  int index;
};

template <class Tile>
struct QuantizedProduct {
  // Blocks of input in local memory at a time, over all tokens: 10 KB leaves a core fully occupied.
  static constexpr int kStaged = 256;
  static constexpr bool kRounds = true;

  struct Staged {
    sycl::vec<uint32_t, 4> codes[kStaged][2];
    // The scale's bits. Then the bits of what the minimum multiplies, or else what the zero point
    // adds to each part's integer dot product.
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
    const int32_t scale_bits = sycl::bit_cast<int32_t>(scale), sum = half + other_half;
    if constexpr (Tile::kHasMinimum) {
      const float total = Tile::kMinimumSign * scale * static_cast<float>(sum);
      staged.terms[index] = {scale_bits, sycl::bit_cast<int32_t>(total)};
    } else if constexpr (Tile::kParts == 1) {
      staged.terms[index] = {scale_bits, -Tile::kZero * sum};
    } else {
      staged.terms[index] = {scale_bits, -Tile::kZero * half, -Tile::kZero * other_half, 0};
    }
  }

  template <int Tokens>
  static XPU_LLM_INLINE void add_block(const Item& item, const uint8_t* row, int block, RowShape,
                                       const Staged& staged, int index, float (&sums)[Tokens]) {
    constexpr int kQuads = kBlock / 4 / Tile::kParts;
    const StoredTile<Tile> tile(item, row, block);
    uint32_t quads[kBlock / 4];
    tile.read_quads(quads);
    float scales[Tile::kParts], minimum = 0;
    XPU_LLM_UNROLL
    for (int part = 0; part < Tile::kParts; ++part) scales[part] = tile.scale(part);
    if constexpr (Tile::kHasMinimum) minimum = tile.minimum();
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
        sums[t] = sycl::fma(static_cast<float>(sum), scales[part] * sycl::bit_cast<float>(terms[0]),
                            sums[t]);
      }
      if constexpr (Tile::kHasMinimum)
        sums[t] = sycl::fma(minimum, sycl::bit_cast<float>(terms[1]), sums[t]);
    }
  }

 private:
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

  struct Staged {
    Pack<float, kStagedRun> runs[kStaged][kBlock / kStagedRun];
  };

  static XPU_LLM_INLINE void stage(const Item& item, Staged& staged, int index,
                                   const Pack<float, kStagedRun>& x) {
    staged.runs[index][item.lane % 4] = x;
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
  static XPU_LLM_INLINE void add_block(const Item&, const T* row, int block, RowShape shape,
                                       const Staged& staged, int index, float (&sums)[Tokens]) {
    XPU_LLM_NO_UNROLL
    for (int run = 0; run < kBlock / kStagedRun; ++run) {
      const int first = block * kBlock + run * kStagedRun;
      if (first >= shape.width) break;
      const auto w =
          shape.aligned ? load_aligned<kStagedRun>(row + first) : load_spaced(row, first, shape);
      add_run(w, staged, index, run, sums);
    }
  }

 private:
  // One at a time, shifted in, so that there is one address and not eight.
  static XPU_LLM_INLINE Pack<float, kStagedRun> load_spaced(const T* row, int first,
                                                            RowShape shape) {
    Pack<float, kStagedRun> w{};
    XPU_LLM_NO_UNROLL
    for (int column = first; column < first + kStagedRun; ++column) {
      XPU_LLM_UNROLL
      for (int i = 1; i < kStagedRun; ++i) w.at[i - 1] = w.at[i];
      w.at[kStagedRun - 1] =
          column < shape.width ? widen(row[row_offset(column, shape.stride)]) : 0.0f;
    }
    return w;
  }
};

template <class Tile>
struct Fp8Product : FloatInput {
  template <int Tokens>
  static XPU_LLM_INLINE void add_block(const Item& item, const uint8_t* row, int block, RowShape,
                                       const Staged& staged, int index, float (&sums)[Tokens]) {
    using Fp8 = typename Tile::Levels;
    const StoredTile<Tile> tile(item, row, block);
    const float scale = tile.scale(0) * kGain<Fp8>;
    XPU_LLM_NO_UNROLL
    for (int run = 0; run < kBlock / kStagedRun; ++run) {
      sycl::vec<uint32_t, 2> words;
      tile.body.template read<uint32_t>(2 * run * kWordRun, words);
      Pack<float, kStagedRun> w;
      widen_word<Fp8>(words[0], w.at);
      widen_word<Fp8>(words[1], w.at + 4);
      XPU_LLM_UNROLL
      for (float& each : w.at) each *= scale;
      add_run(w, staged, index, run, sums);
    }
  }
};

template <class Weight>
struct ProductFor {
  using Type = FloatProduct<Weight>;
};
template <int Bits, Scaling S, class Levels>
struct ProductFor<Tile<Bits, S, Levels>> {
  using Format = Tile<Bits, S, Levels>;
  using Type = std::conditional_t<Format::kIsFloat, Fp8Product<Format>, QuantizedProduct<Format>>;
};

}  // namespace xpu_llm
