// MLA on its latent cache. As in attention.h, a work-item owns a key for the scores, and a few
// channels for the weighted sum.
#pragma once

#include "sycl/kernels/rope.h"
#include "sycl/latent_arguments.h"

namespace xpu_llm {

struct LatentAppendBody {
  static void run(const LatentAppend<LatentAppendBody>& args, Item item) {
    const CacheShape& cache = args.cache;
    const int token = item.group / 2, latent = args.heads.latent_dim, rope = args.heads.rope_dim;
    const bool is_latent = item.group % 2 == 0, has_profile = is_latent && args.key_spreads;
    const float* x = args.input + row_offset(token, latent + rope) + (is_latent ? 0 : latent);
    const Sequence sequence = sequence_of_token(cache.batch, args.starts, args.lengths, token);
    const Slot at = slot_of(args.block_table, cache.table_width, cache.page_size, sequence.index,
                            sequence.place_of(token) - cache.first);
    append<kSubGroup>(item, cache, is_latent, args, at, 0, is_latent ? latent : rope, [&](int i) {
      return has_profile ? (x[i] - args.key_centers[i]) / args.key_spreads[i] : x[i];
    });
  }
};

template <class T>
class LatentAttentionBody {
 public:
  using Arguments = LatentAttention<LatentAttentionBody>;

  static void run(const Arguments& args, Item item) {
    LatentAttentionBody(args, item, item.local<Local>()).compute();
  }

 private:
  static constexpr int kItems = LatentAttention<>::kItems;
  static constexpr int kValueRun = kMaxLatent / kItems;
  static constexpr uint32_t kHidden = 0xFFFFFFFF;
  // Finite, so that a row that has seen no key yet makes no NaN.
  static constexpr float kLowest = -3e38f;
  using Rows = float[kLatentRows];

  struct Local {
    alignas(16) float queries[kLatentRows][kMaxLatent + kMaxLatentRope];
    alignas(16) float weights[kItems][kLatentRows];
    uint32_t offsets[kItems];
  };

  XPU_LLM_INLINE LatentAttentionBody(const Arguments& args, const Item& item, Local& local)
      : args_(args), item_(item), local_(local), heads_(args.shape.heads) {
    const int piece = item.group / args.shape.spans, chunks = ceil_div(heads_.queries, kLatentRows);
    span_ = item.group % args.shape.spans;
    token_ = piece / chunks;
    first_head_ = piece % chunks * kLatentRows;
  }

  // The softmax ignores what the keys' center adds to all of a row's scores.
  XPU_LLM_INLINE void stage_queries() const {
    const int latent = heads_.latent_dim, width = args_.shape.query_width;
    const float scale =
        args_.shape.scale * (args_.query_scales ? args_.query_scales[token_] : 1.0f);
    XPU_LLM_NO_UNROLL
    for (int r = 0; r < kLatentRows; ++r) {
      const int head = smaller(first_head_ + r, heads_.queries - 1);
      const float* absorbed = args_.absorbed + row_offset(token_ * heads_.queries + head, latent);
      const float* rotary = args_.queries + row_offset(token_, width) +
                            (head + 1) * (width / heads_.queries) - heads_.rope_dim;
      for (int i = item_.index; i < latent; i += kItems)
        local_.queries[r][i] =
            absorbed[i] * scale * (args_.key_spreads ? args_.key_spreads[i] : 1.0f);
      if (item_.index < heads_.rope_dim)
        local_.queries[r][kMaxLatent + item_.index] = rotary[item_.index] * scale;
    }
    item_.barrier();
  }

  XPU_LLM_INLINE void add_scores(const uint8_t* data, uint32_t offset, int first, int dim,
                                 float scale, Rows& scores) const {
    Rows sums = {};
    XPU_LLM_NO_UNROLL
    for (int channel = 0; channel < dim; channel += kLatentRun) {
      const auto key =
          load_aligned<kLatentRun>(reinterpret_cast<const T*>(data) + (offset + channel));
      XPU_LLM_UNROLL
      for (int r = 0; r < kLatentRows; ++r) {
        const auto query = load_aligned<kLatentRun>(local_.queries[r] + first + channel);
        XPU_LLM_UNROLL
        for (int i = 0; i < kLatentRun; ++i) sums[r] = sycl::fma(key.at[i], query.at[i], sums[r]);
      }
    }
    XPU_LLM_UNROLL
    for (int r = 0; r < kLatentRows; ++r) scores[r] = sycl::fma(sums[r], scale, scores[r]);
  }

  // Leaves the weights of this work-item's key in local memory. `totals` are its own share.
  XPU_LLM_INLINE void weigh(int sequence, int key, bool shown, Rows& largest, Rows& totals,
                            float (&sums)[kLatentRows][kValueRun]) const {
    const CacheShape& cache = args_.cache;
    Rows scores = {};
    uint32_t offset = kHidden;
    float scale = 1;
    if (shown) {
      const Slot at = slot_of(args_.block_table, cache.table_width, cache.page_size, sequence,
                              key - cache.first);
      float rope_scale = 1;
      if constexpr (kIsCode<T>) {
        scale = args_.key_scales[cache.key_scales.offset(at, 0)] * kGain<T>;
        rope_scale = args_.value_scales[cache.value_scales.offset(at, 0)] * kGain<T>;
      }
      offset = cache.keys.offset(at, 0);
      add_scores(args_.keys, offset, 0, heads_.latent_dim, scale, scores);
      add_scores(args_.values, cache.values.offset(at, 0), kMaxLatent, heads_.rope_dim, rope_scale,
                 scores);
    }
    // This waits for the last tile's weights to be used.
    item_.barrier();
    XPU_LLM_UNROLL
    for (int r = 0; r < kLatentRows; ++r) {
      const float score = shown ? scores[r] : -INFINITY, before = largest[r];
      largest[r] = sycl::fmax(before, sycl::reduce_over_group(item_.all, score, sycl::maximum<>()));
      const float weight = sycl::exp(score - largest[r]), shrink = sycl::exp(before - largest[r]);
      totals[r] = sycl::fma(totals[r], shrink, weight);
      local_.weights[item_.index][r] = weight * scale;
      XPU_LLM_UNROLL
      for (int i = 0; i < kValueRun; ++i) sums[r][i] *= shrink;
    }
    local_.offsets[item_.index] = offset;
    item_.barrier();
  }

  XPU_LLM_INLINE void add_values(int keys, int channel,
                                 float (&sums)[kLatentRows][kValueRun]) const {
    XPU_LLM_NO_UNROLL
    for (int key = 0; key < keys; ++key) {
      const uint32_t offset = local_.offsets[key];
      if (offset == kHidden) continue;
      const auto value =
          load_aligned<kValueRun>(reinterpret_cast<const T*>(args_.keys) + (offset + channel));
      const auto weights = load_aligned<kLatentRows>(local_.weights[key]);
      XPU_LLM_UNROLL
      for (int r = 0; r < kLatentRows; ++r) {
        XPU_LLM_UNROLL
        for (int i = 0; i < kValueRun; ++i)
          sums[r][i] = sycl::fma(weights.at[r], value.at[i], sums[r][i]);
      }
    }
  }

  XPU_LLM_INLINE void write_row(int r, int channel, const float (&sums)[kValueRun], float largest,
                                float total) const {
    const int spans = args_.shape.spans, dim = heads_.latent_dim;
    const int head = token_ * heads_.queries + first_head_ + r;
    float* out = args_.output + row_offset(head * spans + span_, spans == 1 ? dim : dim + 2);
    const float inverse = spans > 1 ? 1.0f : total == 0 ? 0.0f : 1 / total;
    XPU_LLM_UNROLL
    for (int i = 0; i < kValueRun; ++i) {
      float sum = sums[i];
      if (args_.key_spreads)
        sum = sum * args_.key_spreads[channel + i] + total * args_.key_centers[channel + i];
      out[channel + i] = sum * inverse;
    }
    if (spans > 1 && channel == 0) {
      out[dim] = largest;
      out[dim + 1] = total;
    }
  }

  XPU_LLM_INLINE void compute() const {
    const LatentAttentionShape& shape = args_.shape;
    const Sequence sequence =
        sequence_of_token(args_.cache.batch, args_.starts, args_.lengths, token_);
    const int last_end = sequence.place_of(token_) + 1;
    const int span_keys = round_up(ceil_div(last_end - args_.cache.first, shape.spans), kSubGroup);
    const int begin = args_.cache.first + span_ * span_keys,
              end = smaller(last_end, begin + span_keys);
    const uint8_t* mask = args_.mask;
    if (mask)
      mask += sequence.index * shape.mask_sequence_stride +
              (token_ - sequence.first_token) * shape.mask_query_stride;
    stage_queries();

    const int channel = item_.index * kValueRun;
    const bool has_channels = channel < heads_.latent_dim;
    Rows largest, totals = {};
    XPU_LLM_UNROLL
    for (int r = 0; r < kLatentRows; ++r) largest[r] = kLowest;
    float sums[kLatentRows][kValueRun] = {};
    XPU_LLM_NO_UNROLL
    for (int first = begin; first < end; first += kItems) {
      const int key = first + item_.index;
      weigh(sequence.index, key, key < end && (!mask || mask[key]), largest, totals, sums);
      add_values(has_channels ? smaller(kItems, end - first) : 0, channel, sums);
    }
    XPU_LLM_UNROLL
    for (int r = 0; r < kLatentRows; ++r) {
      const float total = sycl::reduce_over_group(item_.all, totals[r], sycl::plus<>());
      if (has_channels && first_head_ + r < heads_.queries)
        write_row(r, channel, sums[r], largest[r], total);
    }
  }

  const Arguments& args_;
  const Item& item_;
  Local& local_;
  const LatentHeads heads_;
  int span_, token_, first_head_;
};

}  // namespace xpu_llm
