// A Sink that passes launches on to another. Split-K attention takes a second launch, and wins it
// back here, by doing the work of the rope_append before it.
#pragma once

#include <optional>
#include <string>

#include "sycl/xmx_arguments.h"

namespace xpu_llm {

template <class Sink>
class RopeFusion {
 public:
  explicit RopeFusion(Sink& sink) : sink_(sink) {}

  template <class Arguments>
  void operator()(const std::string& name, int64_t groups, const Arguments& args) {
    flush();
    sink_(name, groups, args);
  }

  void operator()(const std::string& name, int64_t groups, const RopeAppend<>& args) {
    flush();
    held_ = Held{name, groups, args};
  }

  void operator()(const std::string& name, int64_t groups, const Attention<>& a) {
    const bool has_kernel = name.find("_any") == name.npos;
    if (!held_ || !has_kernel || !leads_into(*held_, groups, a)) {
      flush();
      sink_(name, groups, a);
      return;
    }
    const RopeAppend<>& r = held_->args;
    sink_("rope_" + name, groups,
          RopeAttention<>{r.qkv,          a.output,        r.angles,     r.query_scales,
                          r.query_weight, r.query_bias,    r.key_weight, r.key_bias,
                          r.keys,         r.values,        r.key_scales, r.value_scales,
                          r.key_centers,  r.key_spreads,   a.starts,     a.lengths,
                          a.block_table,  a.key_positions, a.mask,       a.sinks,
                          a.slopes,       a.cache,         r.shape,      a.shape});
    held_.reset();
  }

  template <int Lanes>
  void operator()(const std::string& name, int64_t groups, FlashAttention<void, Lanes> a) {
    const Heads heads = a.cache.heads;
    if (held_ && leads_into(*held_, groups, a) && heads.queries / heads.keys <= kMostRotatedHeads) {
      const RopeAppend<>& r = held_->args;
      a.shape.appends = true, a.rope = r.shape;
      a.angles = r.angles, a.query_scales = r.query_scales;
      a.query_weight = r.query_weight, a.query_bias = r.query_bias;
      a.key_weight = r.key_weight, a.key_bias = r.key_bias;
      held_.reset();
    }
    flush();
    sink_(name, groups, a);
  }

  // Call after the last launch.
  void flush() {
    if (held_) sink_(held_->name, held_->groups, held_->args);
    held_.reset();
  }

 private:
  struct Held {
    std::string name;
    int64_t groups;
    RopeAppend<> args;
  };

  template <class AnyAttention>
  static bool leads_into(const Held& rope, int64_t groups, const AnyAttention& attention) {
    const CacheShape& cache = attention.cache;
    const bool is_same_layer =
        rope.args.qkv == attention.queries && rope.args.keys == attention.keys;
    const bool has_whole_kv_heads =
        groups == int64_t{cache.batch.sequences} * cache.heads.keys * attention.shape.spans;
    const int heads = cache.heads.queries + 2 * cache.heads.keys;
    const bool has_one_token_each =
        cache.batch.max_queries == 1 && rope.groups == int64_t{cache.batch.sequences} * heads;
    return attention.shape.spans > 1 && is_same_layer && has_one_token_each && has_whole_kv_heads;
  }

  Sink& sink_;
  std::optional<Held> held_;
};

}  // namespace xpu_llm
