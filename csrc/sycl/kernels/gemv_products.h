// What differs between formats in the GEMV: the form of the staged input, and one block's product.
// A lane owns one row of the tile, so the input is the same for all lanes and no sum crosses them.
#pragma once

#include "sycl/kernels/common.h"

namespace xpu_llm {

// Four neighbouring lanes stage a block, each this many of its values.
constexpr int kStagedRun = kBlock / 4;

template <class Tile>
struct QuantizedProduct {
  // Blocks of input in local memory at a time, over all tokens: 10 KB leaves a core fully occupied.
  static constexpr int kStaged = 256;

  struct Staged {
    sycl::vec<uint32_t, 4> codes[kStaged][2];
    // The scale's bits, and what the weights' zero point adds to the integer dot product.
    sycl::vec<int32_t, 2> terms[kStaged];
  };

  // All lanes call this together.
  static XPU_LLM_INLINE void stage(const Item& item, Staged& staged, int index,
                                   const Pack<float, kStagedRun>& x) {
    const auto across_block = [&](auto value, auto merge) {
      value = merge(value, sycl::permute_group_by_xor(item.sub, value, 1));
      return merge(value, sycl::permute_group_by_xor(item.sub, value, 2));
    };
    uint32_t bits = 0;
    XPU_LLM_UNROLL
    for (int i = 0; i < kStagedRun; ++i) bits = sycl::max(bits, magnitude_bits(x.at[i]));
    const float largest = from_bits(across_block(bits, sycl::maximum<>()));
    const float inverse = largest > kTiny ? 127.0f / largest : 0.0f;

    sycl::vec<uint32_t, 2> words(0);
    XPU_LLM_UNROLL
    for (int i = 0; i < kStagedRun; ++i) {
      // Adding 1.5 * 2^23 rounds to nearest even, and leaves the integer in the low bits.
      const uint32_t code = bits_of(sycl::fma(x.at[i], inverse, 12582912.0f)) & 0xFF;
      words[i / 4] |= code << 8 * (i % 4);
    }
    const int32_t sum =
        across_block(dot(0x01010101, words[0], dot(0x01010101, words[1], 0)), sycl::plus<>());
    const int quarter = item.lane % 4;
    reinterpret_cast<sycl::vec<uint32_t, 2>*>(staged.codes[index])[quarter] = words;
    if (quarter == 0)
      staged.terms[index] = {sycl::bit_cast<int32_t>(largest * (1.0f / 127)), -Tile::kZero * sum};
  }

  template <int Tokens>
  static XPU_LLM_INLINE void add_block(const Item& item, const uint8_t* row, int block, int, bool,
                                       const Staged& staged, int index, float (&sums)[Tokens]) {
    namespace syclex = sycl::ext::oneapi::experimental;
    constexpr int kWords = Tile::kCodeBytes / 64;
    const uint8_t* tile = row + static_cast<uint32_t>(block) * Tile::kBytes;
    const syclex::properties block_read{syclex::data_placement_striped, syclex::contiguous_memory,
                                        syclex::full_group, syclex::alignment<16>};
    const auto global = [](const auto* pointer) {
      return sycl::address_space_cast<sycl::access::address_space::global_space,
                                      sycl::access::decorated::yes>(pointer)
          .get_decorated();
    };
    sycl::vec<uint32_t, kWords> words;
    syclex::group_load(item.sub, global(reinterpret_cast<const uint32_t*>(tile)), words,
                       block_read);
    uint16_t scale_bits = 0;
    syclex::group_load(item.sub, global(reinterpret_cast<const uint16_t*>(tile + Tile::kCodeBytes)),
                       scale_bits, block_read);

    uint32_t quads[kBlock / 4];
    XPU_LLM_UNROLL
    for (int q = 0; q < kBlock / 4; ++q)
      quads[q] = Tile::kBits == 8 ? words[q % kWords] : words[q / 2] >> 4 * (q % 2) & 0x0F0F0F0F;
    const float scale = half_to_float(scale_bits);
    XPU_LLM_UNROLL
    for (int t = 0; t < Tokens; ++t) {
      const sycl::vec<int32_t, 2> terms = staged.terms[index + t];
      const sycl::vec<uint32_t, 4> x[] = {staged.codes[index + t][0], staged.codes[index + t][1]};
      int32_t sum = terms[1];
      XPU_LLM_UNROLL
      for (int q = 0; q < kBlock / 4; ++q) sum = dot(quads[q], x[q / 4][q % 4], sum);
      sums[t] =
          sycl::fma(static_cast<float>(sum), scale * sycl::bit_cast<float>(terms[0]), sums[t]);
    }
  }

 private:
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

template <class T>
struct FloatProduct {
  static constexpr int kStaged = 128;

  struct Staged {
    Pack<float, kStagedRun> runs[kStaged][kBlock / kStagedRun];
  };

  static XPU_LLM_INLINE void stage(const Item& item, Staged& staged, int index,
                                   const Pack<float, kStagedRun>& x) {
    staged.runs[index][item.lane % 4] = x;
  }

  template <int Tokens>
  static XPU_LLM_INLINE void add_block(const Item&, const T* row, int block, int width,
                                       bool aligned, const Staged& staged, int index,
                                       float (&sums)[Tokens]) {
    XPU_LLM_NO_UNROLL
    for (int run = 0; run < kBlock / kStagedRun; ++run) {
      const int first = block * kBlock + run * kStagedRun;
      if (first >= width) break;
      const auto w = aligned ? load_aligned<kStagedRun>(row + first)
                             : load_unaligned<kStagedRun>(row + first, width - first);
      XPU_LLM_UNROLL
      for (int t = 0; t < Tokens; ++t) {
        const auto x = load_aligned<kStagedRun>(staged.runs[index + t][run].at);
        XPU_LLM_UNROLL
        for (int i = 0; i < kStagedRun; ++i) sums[t] = sycl::fma(w.at[i], x.at[i], sums[t]);
      }
    }
  }
};

}  // namespace xpu_llm
