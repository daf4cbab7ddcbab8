// The arithmetic of the sampling op, for both native backends.
//
// Scores become integers that order the same way, and so do weights. Each filter is then a least
// score that bisection finds, without a sort, and no sum depends on its order.
#pragma once

#include "scalars.h"

namespace xpu_llm {

constexpr float kNotANumber = -1, kNothingAllowed = -2;
constexpr uint32_t kRankOfNan = 0xFFFFFFFF, kRankOfInfinity = 0xFF800000,
                   kRankOfNothing = 0x007FFFFF;
// The best token's weight. One that is kFaintest temperatures below it has none.
constexpr float kFullWeight = 1 << 30, kFaintest = 21;

static inline uint32_t rank_of_score(float score) {
  // Adding zero leaves one kind of zero.
  const uint32_t bits = bits_of(score + 0.0f);
  const uint32_t flipped = bits ^ ((0u - (bits >> 31)) | 0x80000000);
  // Without a branch, which would keep a loop of these from being vectorized.
  return flipped | (0u - ((0x7F800000 - magnitude_bits(score)) >> 31));
}
static inline float score_of_rank(uint32_t rank) {
  return from_bits(rank >> 31 ? rank & 0x7FFFFFFF : ~rank);
}

template <class T>
static inline float rounded_to(float value) {
  T narrow;
  assign(narrow, value);
  return to_float(narrow);
}

static inline float penalized(float score, float count, const SamplingSettings& settings) {
  const float penalty = count > 0 ? settings.repetition_penalty : 1.0f;
  const float times = static_cast<float>(static_cast<int32_t>(count));
  const float cost = times * settings.frequency_penalty + settings.presence_penalty;
  return (score < 0 ? score * penalty : score / penalty) - (count >= 1 ? cost : 0.0f);
}

// The highest rank at which `reaches` holds. It holds for all up to `known`, and never again once
// it has failed.
template <class Reaches>
static inline uint32_t highest_rank(uint32_t known, Reaches reaches) {
  uint32_t rank = 0;
  for (uint32_t bit = 0x80000000; bit; bit >>= 1)
    if ((rank | bit) <= known || reaches(rank | bit)) rank |= bit;
  return rank;
}

// total * share / 2^24
static inline uint64_t share_of(uint64_t total, uint32_t share) {
  return (total >> 24) * share + ((total & 0xFFFFFF) * share >> 24);
}

static inline uint64_t nucleus_of(uint64_t total, const SamplingSettings& settings) {
  return larger<uint64_t>(
      1, share_of(total, static_cast<uint32_t>(larger(settings.top_p, 0.0f) * (1 << 24))));
}

// Where this draw falls among the cumulative weights.
static inline uint64_t draw_from(uint64_t total, const SamplingSettings& settings) {
  const auto mixed = [](uint32_t x, float value) {
    x += static_cast<uint32_t>(value) + 0x9E3779B9;
    x = (x ^ x >> 15) * 0x21F0AAAD;
    x = (x ^ x >> 15) * 0x735A2D97;
    return x ^ x >> 15;
  };
  return share_of(
      total, mixed(mixed(mixed(0, settings.low_seed), settings.high_seed), settings.draws) >> 8);
}

// `counts` and `id` may be null.
static inline void record_choice(int token, uint32_t best, SamplingSettings& settings,
                                 float* counts, float& output, int64_t* id) {
  const bool has_token = best != kRankOfNan && best > kRankOfNothing;
  output = has_token            ? static_cast<float>(token)
           : best == kRankOfNan ? kNotANumber
                                : kNothingAllowed;
  settings.draws += 1;
  if (counts && has_token) counts[token] += 1;
  if (id) *id = has_token ? token : 0;
}

}  // namespace xpu_llm
