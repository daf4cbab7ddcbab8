// The arguments of MLA's kernels, under the rules of arguments.h.
#pragma once

#include "sycl/arguments.h"

namespace xpu_llm {

// A sub-group for each token's latent, and one for its rotary part.
template <class Body = void>
struct LatentAppend {
  static constexpr int kItems = kSubGroup;
  const float* input;
  uint8_t *keys, *values;
  float *key_scales, *value_scales;
  const float *key_centers, *key_spreads;
  const int32_t *starts, *lengths, *block_table;
  CacheShape cache;
  LatentHeads heads;

  template <class F>
  void each(F f) const {
    f(input, keys, values, key_scales, value_scales, key_centers, key_spreads, starts, lengths,
      block_table, cache, heads);
  }
  XPU_LLM_KERNEL_BODY
};

struct LatentAttentionShape {
  int64_t mask_sequence_stride;
  int64_t mask_query_stride;
  LatentHeads heads;
  int32_t query_width;
  int32_t spans;
  float scale;
};

constexpr int kLatentRows = 4;
constexpr int kMaxLatent = 512;
constexpr int kMaxLatentRope = 128;
// Both parts of a key are read this many channels at a time.
constexpr int kLatentRun = 8;

// A work-group for each token, kLatentRows heads, and span of the keys. Several spans leave in
// `output` what ReduceSplits takes.
template <class Body = void>
struct LatentAttention {
  static constexpr int kItems = 128;
  const float *absorbed, *queries, *query_scales;
  float* output;
  const uint8_t *keys, *values;
  const float *key_scales, *value_scales, *key_centers, *key_spreads;
  const int32_t *starts, *lengths, *block_table;
  const uint8_t* mask;
  CacheShape cache;
  LatentAttentionShape shape;

  template <class F>
  void each(F f) const {
    f(absorbed, queries, query_scales, output, keys, values, key_scales, value_scales, key_centers,
      key_spreads, starts, lengths, block_table, mask, cache, shape);
  }
  XPU_LLM_KERNEL_BODY
};

}  // namespace xpu_llm
