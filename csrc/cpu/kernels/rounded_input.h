// A row of activations as int8 blocks, followed by the remainders of its outlier blocks.
#pragma once

#include "cpu/kernels/common.h"

namespace xpu_llm {
namespace {

// Whether one token takes stepped_products.h.
template <class Tile>
constexpr bool kIsStepped = Tile::kBits < 4;

// Where sums are 16 bits wide, those of 5-bit codes fit only without their zero point.
template <class Tile>
constexpr bool kWraps = !std::is_same_v<NibbleSums, Ints> && Tile::kBits == 5 &&
                        !Tile::kHasMinimum && Tile::kParts == 1;

template <int Parts>
struct ShortTerms {};
// For those formats: each part's offset, or what its minimum multiplies without the scale.
template <>
struct ShortTerms<2> {
  int16_t short_terms[2];
};

template <int Parts>
struct RoundedBlock : ShortTerms<Parts> {
  int8_t codes[kBlock];
  float scale;
  union {
    int32_t offsets[Parts];  // what the zero point adds to each part's integer dot product
    float sums[Parts];       // what each part's minimum multiplies
  };
};

template <class Tile>
using InputBlockOf = RoundedBlock<Tile::kParts>;

// A count, and then that many entries. `Block` may be const.
template <class Block>
struct Remainders {
  template <class T>
  using LikeBlock = std::conditional_t<std::is_const_v<Block>, const T, T>;
  struct Entry {
    int32_t block;
    std::remove_const_t<Block> rounded;
  };

  Block* end_of_row;

  LikeBlock<int32_t>& count() const { return *reinterpret_cast<LikeBlock<int32_t>*>(end_of_row); }
  LikeBlock<Entry>& at(int i) const { return reinterpret_cast<LikeBlock<Entry>*>(&count() + 1)[i]; }
};

// In blocks, with room for a remainder of each.
template <class Block>
constexpr int rounded_row_size(int blocks) {
  const size_t bytes = sizeof(int32_t) + blocks * sizeof(typename Remainders<Block>::Entry);
  return blocks + static_cast<int>(ceil_div(bytes, sizeof(Block)));
}

template <class Tile>
XPU_LLM_INLINE void round_block(Floats low, Floats high, InputBlockOf<Tile>& out) {
  constexpr int kZeroLeft = Tile::kBits == 8 ? kByteZeroLeft : Tile::kZero;
  const float largest = largest_magnitude(low, high);
  const Floats inverse = splat(largest > kTiny ? 127 / largest : 0);
  out.scale = largest * (1.0f / 127);
  const int32_t sum = store_rounded(out.codes, low * inverse, high * inverse);
  int32_t sums[2] = {sum, 0};
  if constexpr (Tile::kParts == 2) {
    for (int i = kBlock / 2; i < kBlock; ++i) sums[1] += out.codes[i];
    sums[0] -= sums[1];
  }
  for (int part = 0; part < Tile::kParts; ++part) {
    if constexpr (Tile::kHasMinimum) {
      out.sums[part] = Tile::kMinimumSign * out.scale * static_cast<float>(sums[part]);
    } else if constexpr (kWraps<Tile>) {
      out.offsets[part] =
          two_offsets(std::conditional_t<kWraps<Tile>, NibbleSums, void>{}, out.codes);
    } else {
      out.offsets[part] = -kZeroLeft * sums[part];
    }
    if constexpr (kIsStepped<Tile>)
      out.short_terms[part] = static_cast<int16_t>(-larger(1, Tile::kZero) * sums[part]);
  }
}

// The same arguments as below. `out` may be x.
XPU_LLM_NOINLINE void rotate_input(const float* x, const float* scales, int blocks, float* out) {
  alignas(64) float factors[kBlock];
  XPU_LLM_UNROLL
  for (int i = 0; i < kBlock; ++i) factors[i] = rotation_factor(i);
  const auto input = [&](int at) {
    const Floats value = load(x + at) * load(factors + at % kBlock);
    return scales ? value * load(scales + at) : value;
  };
  for (int at = 0; at < blocks * kBlock; at += kBlock)
    store_hadamard(out + at, input(at), input(at + kLanes));
}

// Rounds x, times `scales` if there are any. Both fill whole blocks.
template <class Tile>
void quantize_input(const float* x, const float* scales, int blocks, InputBlockOf<Tile>* out) {
  const auto input = [&](int at) {
    return scales ? load(x + at) * load(scales + at) : load(x + at);
  };
  uint32_t log_sum = 0, nonzero = 0, largest = 0;
  for (int b = 0; b < blocks; ++b) {
    round_block<Tile>(input(b * kBlock), input(b * kBlock + kLanes), out[b]);
    const uint32_t level = log_bits(out[b].scale);
    largest = larger(largest, level);
    if (b < kOutlierSample) {
      log_sum += level;
      nonzero += level != 0;
    }
  }

  const Remainders<InputBlockOf<Tile>> remainders{out + blocks};
  const float limit = outlier_limit(log_sum, nonzero);
  remainders.count() = 0;
  if (largest < log_bits(limit)) return;
  for (int b = 0; b < blocks; ++b) {
    if (!(out[b].scale > limit)) continue;
    const auto left_over = [&](int at) {
      return mul_add(load(out[b].codes + at), splat(-out[b].scale), input(b * kBlock + at));
    };
    auto& entry = remainders.at(remainders.count()++);
    entry.block = b;
    round_block<Tile>(left_over(0), left_over(kLanes), entry.rounded);
  }
}

}  // namespace
}  // namespace xpu_llm
