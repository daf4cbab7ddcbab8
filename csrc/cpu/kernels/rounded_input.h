// A row of activations as int8 blocks, followed by the remainders of its outlier blocks.
#pragma once

#include "cpu/kernels/common.h"

namespace xpu_llm {
namespace {

constexpr bool kSumsAreShorts = !std::is_same_v<NibbleSums, Ints>;

template <class S>
constexpr bool kHasSteps = S::kIsRotated || std::is_same_v<S, scalings::SuperBlockAffine> ||
                           std::is_same_v<S, scalings::HalfBlockAffine> ||
                           std::is_same_v<S, scalings::SuperBlockSymmetric<2>>;

// Whether it takes stepped_products.h, for which half a block's sums must fit 16 bits.
template <class Tile>
constexpr bool kIsStepped =
    kHasSteps<typename Tile::Scaling> && Tile::kBits <= (kSumsAreShorts ? 6 : 3);

// How many runs of a block are summed apart.
template <class Tile>
constexpr int kRuns = kIsStepped<Tile> && Tile::kBits + Tile::kHasMinimum > 5 ? 2 : Tile::kParts;

// Whether 16-bit sums wrap around, and fit only once each has its share of the zero point off.
template <class Tile>
constexpr bool kWraps = kSumsAreShorts && !Tile::kHasMinimum &&
                        (kIsStepped<Tile> || (Tile::kBits == 5 && Tile::kParts == 1));

template <int Runs>
struct RoundedBlock {
  int8_t codes[kBlock];
  float scale;
  union {
    int32_t offsets[Runs];  // what the zero point adds to each run's integer dot product
    float sums[Runs];       // what each part's minimum multiplies
    int16_t short_sums[2];  // the same without the scale, for Q2_K
  };
};

template <class Tile>
using InputBlockOf = RoundedBlock<kRuns<Tile>>;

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
  [[maybe_unused]] constexpr int kZeroLeft = Tile::kBits == 8 ? kByteZeroLeft : Tile::kZero;
  const float largest = largest_magnitude(low, high);
  const Floats inverse = splat(largest > kTiny ? 127 / largest : 0);
  out.scale = largest * (1.0f / 127);
  [[maybe_unused]] const int32_t sum = store_rounded(out.codes, low * inverse, high * inverse);
  if constexpr (kWraps<Tile>) {
    using Sums = std::conditional_t<kWraps<Tile>, NibbleSums, void>;
    store_zero_point_shares(Sums{}, out.codes, Tile::kZero, out.offsets);
  } else {
    int32_t sums[2] = {sum, 0};
    if constexpr (Tile::kParts == 2) {
      for (int i = kBlock / 2; i < kBlock; ++i) sums[1] += out.codes[i];
      sums[0] -= sums[1];
    }
    for (int part = 0; part < Tile::kParts; ++part) {
      if constexpr (!Tile::kHasMinimum) {
        out.offsets[part] = -kZeroLeft * sums[part];
      } else if constexpr (kIsStepped<Tile> && Tile::kParts == 2) {
        out.short_sums[part] = static_cast<int16_t>(-sums[part]);
      } else {
        out.sums[part] = Tile::kMinimumSign * out.scale * static_cast<float>(sums[part]);
      }
    }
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
