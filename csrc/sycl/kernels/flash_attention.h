// Flash attention on the XMX units, on the cache as it lies in memory.
//
// Both products are transposed, so a lane owns rows, and the softmax never crosses lanes. For the
// scores, each sub-group takes 16 of a tile's keys. For the weighted sum, it takes 16 channels of
// all its values. So a work-group reads each key and value once, and only the queries and the
// softmax's weights pass through local memory.
#pragma once

#include "sycl/kernels/gemm_input.h"
#include "sycl/kernels/rope.h"

namespace xpu_llm {

template <class T, int Widest, int Lanes>
class FlashAttentionBody {
 public:
  using Arguments = FlashAttention<FlashAttentionBody, Lanes>;

  static void run(const Arguments& args, Item item) {
    const FlashAttentionBody body(args, item, item.local<Local>());
    if (body.first_row_ < body.rows_) body.compute();
  }

 private:
  // Every 8-bit code is exact in bfloat16, whose range also holds a weight times any value's scale.
  using Operand = std::conditional_t<std::is_same_v<T, Half>, Half, Bf16>;
  using Unit = Dpas<Lanes, Operand>;
  using B = typename Unit::B;
  using C = typename Unit::C;
  static constexpr int kShare = Unit::kShare;
  static constexpr int kColumns = flash_columns(Widest);
  static constexpr int kSlices = Widest / (kFlashSubGroups * kDpasDepth);
  // Of 16 keys, or of a slice's 16 channels.
  static constexpr int kFragments = kDpasDepth / kDpasRows;
  // A lane loads this many neighbouring channels of a key, which serve several steps.
  static constexpr int kKeyRun = 4;
  static constexpr int kSteps = kKeyRun / kShare;
  static constexpr int kChunk = kKeyRun * Lanes;
  static constexpr bool kScaled = kIsCode<T>;
  // Keeps small weights clear of float16's subnormals.
  static constexpr float kLift = std::is_same_v<Operand, Half> ? 16384.0f : 1.0f;
  static constexpr uint32_t kHidden = 0xFFFFFFFF;
  // Finite, so that a row that has seen no key yet makes no NaN.
  static constexpr float kLowest = -3e38f;
  // Scores are kept times this, for the hardware's exp2.
  static constexpr float kLog2E = 1.44269504f;

  struct SharedB {
    Simd<int, 4> halves[2][Lanes];

    XPU_LLM_INLINE B get(int lane) const { return joined(halves[0][lane], halves[1][lane]); }
    XPU_LLM_INLINE void set(int lane, B b) {
      halves[0][lane] = b.lo;
      halves[1][lane] = b.hi;
    }
  };

  struct Local {
    SharedB queries[Widest / kDpasDepth][kColumns];
    SharedB weights[kFlashSubGroups][kColumns];
    // Each sub-group's largest scores, and in the end its total weights.
    Simd<float, kColumns> shares[kFlashSubGroups][Lanes];
    float gains[kColumns][Lanes];
    float shifts[kColumns][Lanes];  // what the keys' center adds to each score
    uint32_t value_offsets[kFlashKeys];
    alignas(16) float rotated[kMostRotatedHeads][Widest];
  };

  using Columns = Simd<float, kColumns>;
  using Products = C[kFragments][kColumns];

  // This lane's share of a sub-group's 16 keys.
  struct Keys {
    uint32_t offsets[kShare], value_offsets[kShare];
    float scales[kShare], value_scales[kShare];
    uint32_t shown;  // a bit for each of the 16
  };

  XPU_LLM_INLINE FlashAttentionBody(const Arguments& args, const Item& item, Local& local)
      : args_(args), shape_(args.shape), item_(item), local_(local), dim_(args.cache.heads.dim) {
    const Heads heads = args.cache.heads;
    const int piece = item.group / shape_.spans, owner = piece / shape_.row_tiles;
    span_ = item.group % shape_.spans;
    kv_head_ = owner % heads.keys;
    sequence_ = sequence_at(args.cache.batch, args.starts, args.lengths, owner / heads.keys);
    group_ = heads.queries / heads.keys;
    rows_ = sequence_.queries * group_;
    // The last rows see the most keys, so they start first.
    first_row_ = (shape_.row_tiles - 1 - piece % shape_.row_tiles) * kColumns * Lanes;
  }

  // Rows past the last repeat it.
  XPU_LLM_INLINE int row_of(int column) const {
    return smaller(first_row_ + column * Lanes + item_.lane, rows_ - 1);
  }
  XPU_LLM_INLINE int token_of(int row) const { return sequence_.first_token + row / group_; }
  XPU_LLM_INLINE int head_of(int row) const { return kv_head_ * group_ + row % group_; }
  XPU_LLM_INLINE int first_key_of(int place) const {
    return larger(args_.cache.first, shape_.window ? place + 1 - shape_.window : 0);
  }
  XPU_LLM_INLINE int end_key_of(int place) const {
    return shape_.causal ? place + 1 : sequence_.length;
  }

  template <int N>
  XPU_LLM_INLINE Simd<uint16_t, N> load(const uint8_t* data, uint32_t offset) const {
    const T* from = reinterpret_cast<const T*>(data) + offset;
    if constexpr (sizeof(T) == 2) {
      return __builtin_bit_cast(Simd<uint16_t, N>,
                                *reinterpret_cast<const Simd<uint32_t, N / 2>*>(from));
    } else {
      const auto floats = load_aligned<N>(from);
      Simd<uint16_t, N> out;
      XPU_LLM_UNROLL
      for (int i = 0; i < N; ++i) out[i] = __builtin_bit_cast(Simd<uint16_t, 2>, floats.at[i])[1];
      return out;
    }
  }

  // Each sequence has one token, so the rows are its heads.
  XPU_LLM_INLINE void rotate_and_append(bool reads_own_key) const {
    const Arguments& a = args_;
    CacheShape cache = a.cache;
    // A constant, so that the code for the other types is left out.
    cache.dtype = kDTypeOf<T>;
    const RopeAppend<RopeAppendBody> rope{
        a.queries,     a.angles, a.query_scales, a.query_weight, a.query_bias,   a.key_weight,
        a.key_bias,    a.keys,   a.values,       a.key_scales,   a.value_scales, a.key_centers,
        a.key_spreads, a.starts, a.lengths,      a.block_table,  cache,          a.rope};
    XPU_LLM_NO_UNROLL
    for (int job = item_.sub_index; job < rows_ + 2 * reads_own_key; job += kFlashSubGroups) {
      const int index = job < rows_
                            ? head_of(job)
                            : cache.heads.queries + (job - rows_) * cache.heads.keys + kv_head_;
      RopeAppendBody::one_head<Lanes>(rope, item_, sequence_.first_token, index, [&](float*) {
        return local_.rotated[smaller(job, kMostRotatedHeads - 1)];
      });
    }
    // Unlike Item::barrier, this covers the key and value in global memory.
    sycl::group_barrier(item_.all);
  }

  // In the order in which `score` meets the keys' channels, and with zeros past the last.
  XPU_LLM_INLINE void stage_queries() const {
    using Run = Simd<float, kKeyRun>;
    const int column = item_.sub_index % kColumns, row = row_of(column);
    const float* query = args_.queries + row_offset(token_of(row), shape_.query_width) +
                         query_head_at(args_.cache.heads, head_of(row)) * dim_;
    const auto run_at = [](const float* from) { return *reinterpret_cast<const Run*>(from); };
    const auto query_run = [&](int channel) {
      if (shape_.appends) return run_at(local_.rotated[row] + channel);
      return run_at(query + channel);
    };
    const auto spread_run = [&](int channel) {
      Run run = query_run(channel);
      if (kScaled && args_.key_spreads)
        run *= run_at(args_.key_spreads + kv_head_ * dim_ + channel);
      return run;
    };
    uint32_t largest = bits_of(1.0f);
    Run shift = 0;
    if (std::is_same_v<Operand, Half>) {
      largest = 0;
      for (int channel = 0; channel < dim_; channel += kKeyRun) {
        const Run run = spread_run(channel);
        XPU_LLM_UNROLL
        for (int i = 0; i < kKeyRun; ++i) largest = sycl::max(largest, magnitude_bits(run[i]));
      }
    } else if (kScaled && args_.key_centers && (shape_.softcap != 0 || args_.sinks)) {
      // A plain softmax ignores what is added to all of its scores.
      for (int channel = 0; channel < dim_; channel += kKeyRun)
        shift += query_run(channel) * run_at(args_.key_centers + kv_head_ * dim_ + channel);
    }
    const RowScale scale(largest);
    if (item_.sub_index < kColumns) {
      const float factor = shape_.scale * kLog2E;
      local_.gains[column][item_.lane] = scale.value() * factor * kGain<T>;
      local_.shifts[column][item_.lane] = (shift[0] + shift[1] + shift[2] + shift[3]) * factor;
    }
    XPU_LLM_NO_UNROLL
    for (int chunk = item_.sub_index / kColumns; chunk * kChunk < dim_;
         chunk += kFlashSubGroups / kColumns) {
      // Two lanes' runs of a key make whole pairs in either form.
      XPU_LLM_NO_UNROLL
      for (int lane = 0; lane < Lanes; lane += 2) {
        const int channel = chunk * kChunk + lane * kKeyRun;
        Run runs[2] = {};
        if (channel < dim_) runs[0] = spread_run(channel), runs[1] = spread_run(channel + kKeyRun);
        XPU_LLM_UNROLL
        for (int step = 0; step < kSteps; ++step) {
          const auto bits = [&](int k) {
            return rounded_to<Operand>(runs[k / kShare][step * kShare + k % kShare] *
                                       scale.inverse());
          };
          XPU_LLM_UNROLL
          for (int i = 0; i < kShare; ++i) {
            const int pair = lane * kShare / 2 + i;
            auto& half = local_.queries[chunk * kSteps + step][column].halves[pair / 4][item_.lane];
            reinterpret_cast<int*>(&half)[pair % 4] = pair_of(bits(2 * i), bits(2 * i + 1));
          }
        }
      }
    }
    item_.barrier();
  }

  // Keys from `end` on repeat the one before, hidden.
  XPU_LLM_INLINE Keys find_keys(int first, int end) const {
    const CacheShape& cache = args_.cache;
    Keys keys;
    uint32_t own = 0;
    XPU_LLM_UNROLL
    for (int i = 0; i < kShare; ++i) {
      const int index = item_.lane * kShare + i, key = smaller(first + index, end - 1);
      const bool shown = first + index < end &&
                         (!args_.mask || args_.mask[sequence_.index * shape_.mask_stride + key]);
      const Slot at = slot_of(args_.block_table, cache.table_width, cache.page_size,
                              sequence_.index, key - cache.first);
      own |= uint32_t{shown} << index;
      keys.offsets[i] = cache.keys.offset(at, kv_head_);
      keys.value_offsets[i] = shown ? cache.values.offset(at, kv_head_) : kHidden;
      if constexpr (kScaled) {
        keys.scales[i] = args_.key_scales[cache.key_scales.offset(at, kv_head_)];
        const float scale = args_.value_scales[cache.value_scales.offset(at, kv_head_)];
        keys.value_scales[i] = shown ? scale : 0.0f;
      }
    }
    keys.shown = sycl::reduce_over_group(item_.sub, own, sycl::plus<>());
    return keys;
  }

  template <class V>
  XPU_LLM_INLINE V of_key(const V (&shares)[kShare], int key) const {
    return sycl::group_broadcast(item_.sub, shares[key % kShare], key / kShare);
  }

  XPU_LLM_INLINE void score(const Keys& keys, Products& scores) const {
    XPU_LLM_NO_UNROLL
    for (int chunk = 0; chunk * kChunk < dim_; ++chunk) {
      const int channel = smaller(chunk * kChunk + item_.lane * kKeyRun, dim_ - kKeyRun);
      Simd<uint16_t, kKeyRun> runs[kDpasDepth];
      XPU_LLM_UNROLL
      for (int key = 0; key < kDpasDepth; ++key)
        runs[key] = load<kKeyRun>(args_.keys, of_key(keys.offsets, key) + channel);
      XPU_LLM_UNROLL
      for (int step = 0; step < kSteps; ++step) {
        typename Unit::A a[kFragments];
        XPU_LLM_UNROLL
        for (int key = 0; key < kDpasDepth; ++key)
          a[key / kDpasRows][key % kDpasRows] =
              Unit::share_of([&](int i) { return runs[key][step * kShare + i]; });
        accumulate(a, local_.queries[chunk * kSteps + step], scores);
      }
    }
  }

  XPU_LLM_INLINE void accumulate(const typename Unit::A (&a)[kFragments],
                                 const SharedB (&shared)[kColumns], Products& sums) const {
    XPU_LLM_UNROLL
    for (int c = 0; c < kColumns; c += 2) {
      const B b[] = {shared[c].get(item_.lane), shared[c + 1].get(item_.lane)};
      // In this order: on Alchemist, the compiler adds an idle DPAS to each run that shares a B.
      XPU_LLM_UNROLL
      for (int i = 0; i < 2 * kFragments; ++i) {
        C& sum = sums[i / 2][c + i % 2];
        sum = Unit::multiply(item_.sub, a[i / 2], b[i % 2], sum);
      }
    }
  }

  template <class Change>
  static XPU_LLM_INLINE void change_each(Products& scores, Change change) {
    XPU_LLM_UNROLL
    for (int key = 0; key < kDpasDepth; ++key) {
      XPU_LLM_UNROLL
      for (int c = 0; c < kColumns; ++c) {
        C& own = scores[key / kDpasRows][c];
        own[key % kDpasRows] = change(own[key % kDpasRows], key, c);
      }
    }
  }

  // Scales, caps and masks. `places` has each row's own key, and `first` is the first of the 16.
  XPU_LLM_INLINE void finish_scores(const Keys& keys, int first, const int (&places)[kColumns],
                                    Products& scores) const {
    Columns gains, shifts;
    uint32_t shown[kColumns], all = keys.shown;
    XPU_LLM_UNROLL
    for (int c = 0; c < kColumns; ++c) {
      gains[c] = local_.gains[c][item_.lane];
      shifts[c] = local_.shifts[c][item_.lane];
      const auto before = [&](int key) { return (1u << sycl::clamp(key - first, 0, 16)) - 1; };
      shown[c] = keys.shown & before(end_key_of(places[c])) & ~before(first_key_of(places[c]));
      all &= shown[c];
    }
    change_each(scores, [&](float score, int key, int c) {
      if constexpr (kScaled)
        return sycl::fma(score * of_key(keys.scales, key), gains[c], shifts[c]);
      return score * gains[c];
    });
    if (shape_.softcap != 0) {
      const float cap = shape_.softcap * kLog2E, slope = 2 / shape_.softcap;
      change_each(scores, [&](float score, int, int) {
        return sycl::fma(sycl::native::recip(sycl::native::exp2(score * slope) + 1), -2 * cap, cap);
      });
    }
    if (sycl::any_of_group(item_.sub, all != 0xFFFF))
      change_each(scores, [&](float score, int key, int c) {
        return shown[c] >> key & 1 ? score : -INFINITY;
      });
  }

  // Leaves the tile's weights in local memory, and returns what shrinks all that came before.
  XPU_LLM_INLINE Columns weigh(const Keys& keys, const Products& scores, Columns& largest,
                               Columns& total) const {
    const auto score = [&](int key, int c) { return scores[key / kDpasRows][c][key % kDpasRows]; };
    Columns own = largest, shrink;
    XPU_LLM_UNROLL
    for (int i = 0; i < kDpasDepth * kColumns; ++i)
      own[i % kColumns] = sycl::fmax(float{own[i % kColumns]}, score(i / kColumns, i % kColumns));
    local_.shares[item_.sub_index][item_.lane] = own;
    // This also waits for the last tile's weights to be used.
    item_.barrier();
    XPU_LLM_UNROLL
    for (int s = 0; s < kFlashSubGroups; ++s) {
      const Columns other = local_.shares[s][item_.lane];
      XPU_LLM_UNROLL
      for (int c = 0; c < kColumns; ++c) own[c] = sycl::fmax(float{own[c]}, float{other[c]});
    }
    XPU_LLM_UNROLL
    for (int c = 0; c < kColumns; ++c) {
      shrink[c] = sycl::native::exp2(largest[c] - own[c]);
      total[c] *= shrink[c];
      Simd<uint16_t, kDpasDepth> weights;
      XPU_LLM_UNROLL
      for (int key = 0; key < kDpasDepth; ++key) {
        const float weight = sycl::native::exp2(score(key, c) - own[c]);
        total[c] += weight;
        // A score's NaN reaches the output through the total, but a scale's has no other way.
        weights[key] = kScaled ? rounded_to<Operand>(weight * of_key(keys.value_scales, key))
                               : number_rounded_to<Operand>(weight * kLift);
      }
      local_.weights[item_.sub_index][c].set(item_.lane, __builtin_bit_cast(B, weights));
    }
    XPU_LLM_UNROLL
    for (int i = 0; i < kShare; ++i)
      local_.value_offsets[item_.sub_index * kDpasDepth + item_.lane * kShare + i] =
          keys.value_offsets[i];
    largest = own;
    item_.barrier();
    return shrink;
  }

  XPU_LLM_INLINE int channel_of(int slice) const {
    return (slice * kFlashSubGroups + item_.sub_index) * kDpasDepth;
  }

  // Hidden keys' values may hold anything, so zeros take their place.
  XPU_LLM_INLINE void add_values(int keys, int channel, Products& sums) const {
    using Run = Simd<uint16_t, kDpasRows>;
    using Words = Simd<uint32_t, kDpasRows / 2>;
    XPU_LLM_NO_UNROLL
    for (int step = 0; step * kDpasDepth < keys; ++step) {
      Run runs[kShare][kFragments];
      XPU_LLM_UNROLL
      for (int i = 0; i < kShare; ++i) {
        const uint32_t offset = local_.value_offsets[step * kDpasDepth + item_.lane * kShare + i];
        const uint32_t kept = offset == kHidden ? 0 : ~0u;
        XPU_LLM_UNROLL
        for (int f = 0; f < kFragments; ++f) {
          const Run run = load<kDpasRows>(args_.values, (offset & kept) + channel + f * kDpasRows);
          runs[i][f] = __builtin_bit_cast(Run, __builtin_bit_cast(Words, run) & kept);
        }
      }
      typename Unit::A a[kFragments];
      XPU_LLM_UNROLL
      for (int m = 0; m < kDpasDepth; ++m)
        a[m / kDpasRows][m % kDpasRows] =
            Unit::share_of([&](int i) { return runs[i][m / kDpasRows][m % kDpasRows]; });
      accumulate(a, local_.weights[step], sums);
    }
  }

  XPU_LLM_INLINE void write(const Products (&sums)[kSlices], Columns largest, Columns total) const {
    local_.shares[item_.sub_index][item_.lane] = total;
    item_.barrier();
    total = 0;
    for (int s = 0; s < kFlashSubGroups; ++s) total += local_.shares[s][item_.lane];
    const int spans = shape_.spans;
    XPU_LLM_UNROLL
    for (int c = 0; c < kColumns; ++c) {
      const int row = first_row_ + c * Lanes + item_.lane;
      if (row >= rows_) continue;
      const int head = token_of(row) * args_.cache.heads.queries + head_of(row);
      float* out = args_.output + row_offset(head * spans + span_, spans == 1 ? dim_ : dim_ + 2);
      const float inverse = spans > 1 ? 1.0f : total[c] == 0 ? 0.0f : 1 / total[c];
      XPU_LLM_UNROLL
      for (int slice = 0; slice < kSlices; ++slice) {
        if (channel_of(slice) >= dim_) continue;
        XPU_LLM_UNROLL
        for (int m = 0; m < kDpasDepth; ++m)
          out[channel_of(slice) + m] =
              sums[slice][m / kDpasRows][c][m % kDpasRows] * (inverse * (kGain<T> / kLift));
      }
      if (spans > 1 && item_.sub_index == 0) {
        out[dim_] = largest[c] * (1 / kLog2E);
        out[dim_ + 1] = total[c];
      }
    }
  }

  XPU_LLM_INLINE void compute() const {
    const auto place_of = [&](int row) { return sequence_.place_of(token_of(row)); };
    const int first_seen = first_key_of(place_of(first_row_));
    const int last_end = end_key_of(place_of(smaller(first_row_ + kColumns * Lanes, rows_) - 1));
    const int span_keys = round_up(ceil_div(last_end - first_seen, shape_.spans), kDpasDepth);
    const int begin = first_seen + span_ * span_keys, end = smaller(last_end, begin + span_keys);
    if (shape_.appends) rotate_and_append(begin < end && end == last_end);
    stage_queries();

    // A sink counts as a first key, whose value is zero.
    const bool has_sinks = args_.sinks && span_ == 0;
    Columns largest = kLowest, total = has_sinks && item_.sub_index == 0 ? 1.0f : 0.0f;
    int places[kColumns];
    XPU_LLM_UNROLL
    for (int c = 0; c < kColumns; ++c) {
      places[c] = place_of(row_of(c));
      if (has_sinks)
        largest[c] =
            larger(element(args_.sinks, shape_.sinks_dtype, head_of(row_of(c))) * kLog2E, kLowest);
    }

    Products sums[kSlices] = {};
    XPU_LLM_NO_UNROLL
    for (int first = begin; first < end; first += kFlashKeys) {
      const int own_first = first + item_.sub_index * kDpasDepth;
      const Keys keys = find_keys(own_first, end);
      Products scores = {};
      score(keys, scores);
      finish_scores(keys, own_first, places, scores);
      const Columns shrink = weigh(keys, scores, largest, total);
      XPU_LLM_UNROLL
      for (int slice = 0; slice < kSlices; ++slice) {
        change_each(sums[slice], [&](float sum, int, int c) { return sum * shrink[c]; });
        const int count = channel_of(slice) < dim_ ? smaller(kFlashKeys, end - first) : 0;
        add_values(count, channel_of(slice), sums[slice]);
      }
    }
    write(sums, largest, total);
  }

  const Arguments& args_;
  const FlashShape& shape_;
  const Item& item_;
  Local& local_;
  const int dim_;
  Sequence sequence_;
  int span_, kv_head_, group_, rows_, first_row_;
};

}  // namespace xpu_llm
