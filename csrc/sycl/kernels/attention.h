// Attention of one token's query heads to the KV head that they share, a tile of keys at a time.
//
// For scores a work-item owns a key, and for the weighted sum it owns a few channels. Neither
// needs a sum across lanes in its inner loop, and each key and value is read once for all heads.
#pragma once

#include "sycl/kernels/gate.h"

namespace xpu_llm {

template <class T, int Rows, bool Aligned>
class AttentionBody {
 public:
  using Arguments = Attention<AttentionBody>;

  static void run(const Arguments& args, Item item) {
    AttentionBody(args, item, item.local<Local>()).compute(nullptr);
  }

  // Sub-groups call `prepare(token, index, query)` for the heads of q, k and v that the work-group
  // needs first: to write each query, and to append the token's key and value if it reads those.
  template <class Prepare>
  static XPU_LLM_INLINE void run(const Arguments& args, const Item& item, Prepare prepare) {
    AttentionBody(args, item, item.local<Local>()).compute(prepare);
  }

 private:
  static constexpr int kItems = Attention<>::kItems;
  static constexpr int kSubGroups = kItems / kSubGroup;
  static constexpr int kMaxDim = Aligned ? kMaxAlignedHeadDim : kMaxHeadDim;
  static constexpr int kKeyRun = sizeof(T) == 1 && Aligned && Rows <= 4 ? 16 : 8;
  // Rows * kValueRun accumulators take a quarter of a thread's registers at most.
  static constexpr int kValueRun = smaller(8, 16 / Rows);
  static constexpr bool kBends = Rows <= kMostBentRows;
  static constexpr bool kScaled = kIsCode<T>;
  static constexpr uint32_t kHidden = 0xFFFFFFFF;
  // Finite, so that a row that has seen no key yet makes no NaN.
  static constexpr float kLowest = -3e38f;

  struct Local {
    alignas(16) float queries[Rows][kMaxDim];
    alignas(32) float weights[kItems][Rows];
    uint32_t value_offsets[kItems];
    float tile_largest[Rows][kSubGroups];
    float totals[Rows][kSubGroups];
    float slopes[Rows];
    float shifts[Rows];  // what the keys' center adds to each score
    int position;        // the query's
    float outputs[kItems * kValueRun];
  };

  XPU_LLM_INLINE AttentionBody(const Arguments& args, const Item& item, Local& local)
      : args_(args), item_(item), local_(local), dim_(args.cache.heads.dim) {
    const Heads heads = args.cache.heads;
    const int group = args.shape.heads_together, chunks = ceil_div(group, Rows);
    const int groups = heads.queries / group;
    span_ = item.group % args.shape.spans;
    const int piece = item.group / args.shape.spans;
    token_ = piece / chunks / groups;
    first_head_ = piece / chunks % groups * group + piece % chunks * Rows;
    kv_head_ = first_head_ / (heads.queries / heads.keys);
    rows_ = smaller(Rows, group - piece % chunks * Rows);
  }

  template <int N>
  XPU_LLM_INLINE Pack<float, N> load(const uint8_t* data, uint32_t offset, int channel) const {
    const T* from = reinterpret_cast<const T*>(data) + (offset + channel);
    if constexpr (Aligned) return load_aligned<N>(from);
    return load_unaligned<N>(from, dim_ - channel);
  }

  // With one sub-group.
  XPU_LLM_INLINE void stage_terms(const float* query, int r) const {
    float shift = 0;
    if (kScaled && args_.key_centers && r < rows_) {
      for (int i = item_.lane; i < dim_; i += kSubGroup)
        shift = sycl::fma(query[i], args_.key_centers[kv_head_ * dim_ + i], shift);
      shift = item_.sum_lanes(shift) * args_.shape.scale;
    }
    if (item_.lane != 0) return;
    local_.shifts[r] = shift;
    local_.slopes[r] = args_.slopes && r < rows_
                           ? element(args_.slopes, args_.shape.slopes_dtype, first_head_ + r)
                           : 0.0f;
  }

  XPU_LLM_INLINE int position_of(int sequence, int key) const {
    if (!args_.key_positions) return key;
    return args_.key_positions[row_offset(sequence, args_.cache.batch.max_length) + key];
  }

  XPU_LLM_INLINE bool pattern_shows(int key_position) const {
    const BlockPattern pattern = args_.shape.blocks;
    const int block = key_position / pattern.size;
    return local_.position / pattern.size - block < pattern.local ||
           is_vertical(pattern, first_head_, block);
  }

  XPU_LLM_INLINE float bend(float score, int r, int distance) const {
    const float cap = args_.shape.softcap;
    score += local_.shifts[r];
    if (cap != 0) score = cap * (2.0f * sigmoid(2.0f * score / cap) - 1.0f);
    return score - local_.slopes[r] * static_cast<float>(distance);
  }

  XPU_LLM_INLINE void stage_queries(std::nullptr_t, bool) const {
    const float* queries = args_.queries + row_offset(token_, args_.shape.query_width) +
                           query_head_at(args_.cache.heads, first_head_) * dim_;
    if (kBends && item_.sub_index < Rows)
      stage_terms(queries + item_.sub_index * dim_, item_.sub_index);
    scale_queries(queries, dim_);
  }

  template <class Prepare>
  XPU_LLM_INLINE void stage_queries(Prepare prepare, bool reads_own_key) const {
    const Heads heads = args_.cache.heads;
    XPU_LLM_NO_UNROLL
    for (int job = item_.sub_index; job < rows_ + 2 * reads_own_key; job += kSubGroups) {
      const int index =
          job < rows_ ? first_head_ + job : heads.queries + (job - rows_) * heads.keys + kv_head_;
      prepare(token_, index, local_.queries[smaller(job, Rows - 1)]);
    }
    // Unlike Item::barrier, this covers the key and value in global memory.
    sycl::group_barrier(item_.all);
    if (kBends && item_.sub_index < Rows)
      stage_terms(local_.queries[item_.sub_index], item_.sub_index);
    if (kBends && kScaled) item_.barrier();
    scale_queries(&local_.queries[0][0], kMaxDim);
  }

  XPU_LLM_INLINE void scale_queries(const float* queries, int stride) const {
    XPU_LLM_NO_UNROLL
    for (int r = 0; r < Rows; ++r)
      for (int i = item_.index; i < round_up(dim_, kKeyRun); i += kItems) {
        float query = 0;
        if (r < rows_ && i < dim_) {
          query = queries[r * stride + i] * args_.shape.scale;
          if (kScaled && args_.key_spreads) query *= args_.key_spreads[kv_head_ * dim_ + i];
        }
        local_.queries[r][i] = query;
      }
    item_.barrier();
  }

  XPU_LLM_INLINE void score(uint32_t key_offset, float (&scores)[Rows]) const {
    XPU_LLM_NO_UNROLL
    for (int channel = 0; channel < dim_; channel += kKeyRun) {
      const auto key = load<kKeyRun>(args_.keys, key_offset, channel);
      XPU_LLM_UNROLL
      for (int r = 0; r < Rows; ++r) {
        const auto query = load_aligned<kKeyRun>(local_.queries[r] + channel);
        XPU_LLM_UNROLL
        for (int i = 0; i < kKeyRun; ++i) scores[r] = sycl::fma(key.at[i], query.at[i], scores[r]);
      }
    }
  }

  // Scores this work-item's key, and leaves its weights and its value's offset in local memory.
  // Lane r of `largest` and of the result is about row r. The result shrinks what came before.
  XPU_LLM_INLINE float weigh(int sequence, int key, bool shown, float& largest) const {
    const CacheShape& cache = args_.cache;
    float scores[Rows] = {};
    float key_scale = 1, value_scale = 1;
    uint32_t value_offset = kHidden;
    if (shown) {
      const Slot at = slot_of(args_.block_table, cache.table_width, cache.page_size, sequence,
                              key - cache.first);
      score(cache.keys.offset(at, kv_head_), scores);
      value_offset = cache.values.offset(at, kv_head_);
      if constexpr (kScaled) {
        key_scale = args_.key_scales[cache.key_scales.offset(at, kv_head_)] * kGain<T>;
        value_scale = args_.value_scales[cache.value_scales.offset(at, kv_head_)] * kGain<T>;
      }
    }
    const int distance =
        kBends && args_.slopes && shown ? local_.position - position_of(sequence, key) : 0;
    const bool bends = args_.shape.softcap != 0 || args_.slopes || args_.key_centers;
    XPU_LLM_UNROLL
    for (int r = 0; r < Rows; ++r) {
      scores[r] *= key_scale;
      if (kBends && bends) scores[r] = bend(scores[r], r, distance);
      if (!shown) scores[r] = -INFINITY;
      const float most = sycl::reduce_over_group(item_.sub, scores[r], sycl::maximum<>());
      if (item_.lane == 0) local_.tile_largest[r][item_.sub_index] = most;
    }
    // This also waits for the last tile's weights to be used.
    item_.barrier();

    const float before = largest;
    XPU_LLM_UNROLL
    for (int s = 0; s < kSubGroups; ++s)
      largest = sycl::fmax(largest, local_.tile_largest[item_.lane % Rows][s]);
    const float shrink = sycl::exp(before - largest);
    XPU_LLM_UNROLL
    for (int r = 0; r < Rows; ++r) {
      const float weight = sycl::exp(scores[r] - sycl::group_broadcast(item_.sub, largest, r));
      const float sum = item_.sum_lanes(weight);
      float& total = local_.totals[r][item_.sub_index];
      const float factor = sycl::group_broadcast(item_.sub, shrink, r);
      if (item_.lane == 0) total = sycl::fma(total, factor, sum);
      local_.weights[item_.index][r] = weight * value_scale;
    }
    local_.value_offsets[item_.index] = value_offset;
    item_.barrier();
    return shrink;
  }

  // Hidden keys' values are never read, so they may hold anything.
  XPU_LLM_INLINE void add_values(int first_key, int keys, int stride, int channel,
                                 float (&sums)[Rows][kValueRun]) const {
    XPU_LLM_NO_UNROLL
    for (int key = first_key; key < keys; key += stride) {
      const uint32_t offset = local_.value_offsets[key];
      if (offset == kHidden) continue;
      const auto value = load<kValueRun>(args_.values, offset, channel);
      const auto weights = load_aligned<Rows>(local_.weights[key]);
      XPU_LLM_UNROLL
      for (int r = 0; r < Rows; ++r) {
        XPU_LLM_UNROLL
        for (int i = 0; i < kValueRun; ++i)
          sums[r][i] = sycl::fma(weights.at[r], value.at[i], sums[r][i]);
      }
    }
  }

  // `local_.outputs` holds `parts` partial sums of row r, each `part_width` long.
  XPU_LLM_INLINE void write_row(int r, int parts, int part_width, float largest) const {
    const int spans = args_.shape.spans;
    const int head = token_ * args_.cache.heads.queries + first_head_ + r;
    float* out = args_.output +
                 (spans == 1 ? row_offset(head, dim_) : row_offset(head * spans + span_, dim_ + 2));
    float total = 0;
    for (int s = 0; s < kSubGroups; ++s) total += local_.totals[r][s];
    const float inverse = spans > 1 ? 1.0f : total == 0 ? 0.0f : 1 / total;
    for (int i = item_.index; i < dim_; i += kItems) {
      float sum = 0;
      for (int part = 0; part < parts; ++part) sum += local_.outputs[part * part_width + i];
      out[i] = sum * inverse;
    }
    if (spans > 1 && item_.index == 0) {
      out[dim_] = largest;
      out[dim_ + 1] = total;
    }
  }

  template <class Prepare>
  XPU_LLM_INLINE void compute(Prepare prepare) const {
    const AttentionShape& shape = args_.shape;
    const Sequence sequence =
        sequence_of_token(args_.cache.batch, args_.starts, args_.lengths, token_);
    const int place = sequence.place_of(token_);
    const int first_seen = larger(args_.cache.first, shape.window ? place + 1 - shape.window : 0);
    const int last_end = shape.causal ? place + 1 : sequence.length;
    const int span_keys = round_up(ceil_div(last_end - first_seen, shape.spans), kSubGroup);
    const int begin = first_seen + span_ * span_keys, end = smaller(last_end, begin + span_keys);
    const uint8_t* mask = args_.mask;
    if (mask)
      mask += sequence.index * shape.mask_sequence_stride +
              (token_ - sequence.first_token) * shape.mask_query_stride;
    // A sink counts as a first key, whose value is zero.
    const bool has_sink = kBends && args_.sinks && span_ == 0 && item_.lane % Rows < rows_;
    float largest = kLowest;
    if (has_sink)
      largest =
          larger(element(args_.sinks, shape.sinks_dtype, first_head_ + item_.lane % Rows), kLowest);
    if (item_.lane < Rows)
      local_.totals[item_.lane][item_.sub_index] = has_sink && item_.sub_index == 0;
    if (kBends && item_.index == 0) local_.position = position_of(sequence.index, place);
    stage_queries(prepare, begin <= place && place < end);

    const int row_items = ceil_div(dim_, kValueRun), parts = kItems / row_items;
    const int part = item_.index / row_items, channel = item_.index % row_items * kValueRun;
    float sums[Rows][kValueRun] = {};
    XPU_LLM_NO_UNROLL
    for (int first = begin; first < end; first += kItems) {
      const int key = first + item_.index;
      bool shown = key < end && (!mask || mask[key]);
      if (kBends && shape.blocks.size) {
        shown = shown && pattern_shows(position_of(sequence.index, key));
        if (!sycl::any_of_group(item_.all, shown)) continue;
      }
      const float shrink = weigh(sequence.index, key, shown, largest);
      XPU_LLM_UNROLL
      for (int r = 0; r < Rows; ++r) {
        const float factor = sycl::group_broadcast(item_.sub, shrink, r);
        XPU_LLM_UNROLL
        for (int i = 0; i < kValueRun; ++i) sums[r][i] *= factor;
      }
      add_values(part, part < parts ? smaller(kItems, end - first) : 0, parts, channel, sums);
    }

    XPU_LLM_UNROLL
    for (int r = 0; r < Rows; ++r) {
      const float row_largest = sycl::group_broadcast(item_.sub, largest, r);
      XPU_LLM_UNROLL
      for (int i = 0; i < kValueRun; ++i) local_.outputs[item_.index * kValueRun + i] = sums[r][i];
      item_.barrier();
      if (r < rows_) write_row(r, parts, row_items * kValueRun, row_largest);
      item_.barrier();
    }
  }

  const Arguments& args_;
  const Item& item_;
  Local& local_;
  const int dim_;
  int span_, kv_head_, token_, first_head_, rows_;
};

struct ReduceSplitsBody {
  static void run(const ReduceSplits<ReduceSplitsBody>& args, Item item) {
    const int dim = args.dim, width = dim + 2;
    const float* partials = args.partials + row_offset(item.group * args.spans, width);
    float largest = -INFINITY;
    for (int s = item.lane; s < args.spans; s += kSubGroup)
      largest = sycl::fmax(largest, partials[s * width + dim]);
    largest = sycl::reduce_over_group(item.sub, largest, sycl::maximum<>());
    for (int i = item.index; i < dim; i += args.kItems) {
      float sum = 0, total = 0;
      for (int s = 0; s < args.spans; ++s) {
        const float* span = partials + s * width;
        const float weight = sycl::exp(span[dim] - largest);
        sum = sycl::fma(weight, span[i], sum);
        total = sycl::fma(weight, span[dim + 1], total);
      }
      args.output[row_offset(item.group, dim) + i] = total == 0 ? 0.0f : sum / total;
    }
  }
};

}  // namespace xpu_llm
