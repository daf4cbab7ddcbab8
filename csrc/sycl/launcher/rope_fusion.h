// A Sink that passes launches on to another. Split-K attention takes a second launch, and wins it
// back here, by doing the work of the rope_append before it.
#pragma once

#include <optional>
#include <string>

#include "sycl/arguments.h"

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
    if (!held_ || !can_fuse(*held_, name, groups, a)) {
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

  static bool can_fuse(const Held& rope, const std::string& name, int64_t groups,
                       const Attention<>& attention) {
    const CacheShape& cache = attention.cache;
    const bool has_kernel = name.rfind("attention_", 0) == 0 && name.find("_any") == name.npos;
    const bool is_same_layer =
        rope.args.qkv == attention.queries && rope.args.keys == attention.keys;
    const bool has_whole_kv_heads =
        groups == int64_t{cache.batch.sequences} * cache.heads.keys * attention.shape.spans;
    const int heads = cache.heads.queries + 2 * cache.heads.keys;
    const bool has_one_token_each =
        cache.batch.max_queries == 1 && rope.groups == int64_t{cache.batch.sequences} * heads;
    return attention.shape.spans > 1 && has_kernel && is_same_layer && has_one_token_each &&
           has_whole_kv_heads;
  }

  Sink& sink_;
  std::optional<Held> held_;
};

}  // namespace xpu_llm
