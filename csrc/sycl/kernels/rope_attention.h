// Decode attention that first rotates its own queries, and appends the new key and value.
#pragma once

#include "sycl/kernels/attention.h"
#include "sycl/kernels/rope.h"

namespace xpu_llm {

template <class T, int Rows>
struct RopeAttentionBody {
  using Attend = AttentionBody<T, Rows, true>;

  static void run(const RopeAttention<RopeAttentionBody>& a, Item item) {
    CacheShape cache = a.cache;
    // A constant, so that the code for the other types is left out.
    cache.dtype = kDTypeOf<T>;
    const RopeAppend<RopeAppendBody> rope{
        a.qkv,         a.angles, a.query_scales, a.query_weight, a.query_bias,   a.key_weight,
        a.key_bias,    a.keys,   a.values,       a.key_scales,   a.value_scales, a.key_centers,
        a.key_spreads, a.starts, a.lengths,      a.block_table,  cache,          a.rope};
    const float* centers = a.shape.softcap != 0 || a.sinks ? a.key_centers : nullptr;
    const Attention<Attend> attention{
        a.qkv,         a.output, a.keys,   a.values,  a.key_scales,  a.value_scales,
        a.key_spreads, centers,  a.starts, a.lengths, a.block_table, a.key_positions,
        a.mask,        a.sinks,  a.slopes, cache,     a.shape};
    Attend::run(attention, item, [&](int token, int index, float* query) {
      RopeAppendBody::one_head(rope, item, token, index, [&](float*) { return query; });
    });
  }
};

}  // namespace xpu_llm
