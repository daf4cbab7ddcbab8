// The linear op for up to Tokens tokens in one pass over the weights. Each work-group normalizes
// and quantizes the input for itself, in local memory, which saves a launch before every linear.
#pragma once

#include "sycl/kernels/gate.h"
#include "sycl/kernels/gemv_products.h"
#include "sycl/kernels/norm.h"
#include "sycl/kernels/rotate_input.h"

namespace xpu_llm {

template <class Weight, int Tokens>
class GemvBody {
 public:
  using Arguments = Gemv<GemvBody>;

  static void run(const Arguments& args, Item item) {
    GemvBody(args, item, item.local<Local>()).compute();
  }

 private:
  using Product = typename ProductFor<Weight>::Type;
  // The columns that a lane stages at once. Eight tokens' float kernels have registers for fewer.
  static constexpr int kRun = !Product::kRounds && Tokens == 8 ? kStagedRun / 2 : kStagedRun;
  using Run = Pack<float, kRun>;
  static constexpr int kItems = Gemv<>::kItems;
  static constexpr int kSubGroups = kItems / kSubGroup;
  static constexpr int kChunkBlocks = Product::kStaged / Tokens;
  static constexpr int kStep = Product::template kStep<Tokens>;
  // A kilobyte prefetched by each of half a card's threads covers its bandwidth times latency.
  static constexpr int kStepsAhead = ceil_div(1024 / kStep, Product::kCodeBytes);

  struct BlockRange {
    int begin;
    int end;
  };

  struct Local {
    typename Product::Staged staged;
    float sums[kSubGroups][kSubGroup];
    float partial[kSubGroups];
    RowStatistics statistics[Tokens];
    // Not in registers, which the second pass of a gated op needs.
    float results[Tokens][kItems];
    float limits[Tokens];
    BlockRange outliers[Tokens];
  };

  struct Source {
    const uint8_t* weight;
    const uint8_t* bias;
    const float* column_scale;
    const int32_t* permutation;
    GemvSegmentShape shape;
  };

  XPU_LLM_INLINE GemvBody(const Arguments& args, const Item& item, Local& local)
      : args_(args),
        shape_(args.shape),
        item_(item),
        local_(local),
        first_token_(item.group / shape_.groups * Tokens),
        tokens_(smaller(Tokens, shape_.tokens - first_token_)),
        is_routed_(Tokens == 1 && args.shape.experts.count),
        first_input_(is_routed_ ? first_token_ / shape_.experts.choices_per_input : first_token_),
        expert_(is_routed_ ? item.uniform(expert_of(args.routes, shape_.experts.chosen,
                                                    first_token_, shape_.experts.count))
                           : 0) {}

  XPU_LLM_INLINE Source source(int index) const {
    const auto pick = [&](auto a, auto b, auto c) { return index == 0 ? a : index == 1 ? b : c; };
    const auto field = [&](auto member) {
      return pick(shape_.first.*member, shape_.second.*member, shape_.third.*member);
    };
    Source from{pick(args_.weight0, args_.weight1, args_.weight2),
                pick(args_.bias0, args_.bias1, args_.bias2),
                pick(args_.column_scale0, args_.column_scale1, args_.column_scale2),
                pick(args_.permutation0, args_.permutation1, args_.permutation2),
                {field(&GemvSegmentShape::rows), field(&GemvSegmentShape::first_column),
                 field(&GemvSegmentShape::first_group), field(&GemvSegmentShape::bias_dtype),
                 field(&GemvSegmentShape::transposed)}};
    from.weight += uint64_t{expert_} * shape_.experts.data_stride;
    from.column_scale += uint64_t{expert_} * shape_.experts.column_scale_stride;
    return from;
  }

  // Tokens past the last repeat it, so that no loop needs a bound that the compiler can't see.
  XPU_LLM_INLINE const float* input_row(int token) const {
    return args_.input + row_offset(first_input_ + smaller(token, tokens_ - 1), shape_.width);
  }

  // N neighbouring columns of the input, as a segment meets them. Without a permutation, `source`
  // is `column`.
  template <int N>
  XPU_LLM_INLINE Pack<float, N> input_at(const Source& from, int token, uint32_t source,
                                         uint32_t column) const {
    const auto load = [&](const auto* vector) { return load_aligned<N>(vector + source); };
    Pack<float, N> x = load(input_row(token));
    const auto apply = [&](const Pack<float, N>& other, auto merge) {
      XPU_LLM_UNROLL
      for (int i = 0; i < N; ++i) x.at[i] = merge(x.at[i], other.at[i]);
    };
    if (shape_.norm.kind != NormKind::none) {
      const RowStatistics row = local_.statistics[token];
      apply(x, [&](float value, float) { return (value - row.mean) * row.gain; });
      if (args_.norm_weight)
        apply(with_floats(args_.norm_weight, shape_.norm.weight_dtype, load),
              [&](float value, float weight) {
                return value * (weight + shape_.norm.weight_offset);
              });
      if (args_.norm_bias)
        apply(with_floats(args_.norm_bias, shape_.norm.bias_dtype, load), sycl::plus<>());
    }
    if (from.column_scale) apply(load_aligned<N>(from.column_scale + column), sycl::multiplies<>());
    return x;
  }

  // Columns `first` to `first + kRun`, and zeros past the last.
  XPU_LLM_INLINE Run input_run(const Source& from, int token, int first) const {
    Run x{};
    if (first >= shape_.width) return x;
    if (shape_.aligned && !from.permutation) return input_at<kRun>(from, token, first, first);
    // One at a time, shifted in: eight 64-bit addresses at once would take a quarter of the
    // registers.
    XPU_LLM_NO_UNROLL
    for (int column = first; column < first + kRun; ++column) {
      XPU_LLM_UNROLL
      for (int i = 1; i < kRun; ++i) x.at[i - 1] = x.at[i];
      x.at[kRun - 1] = 0;
      if (column >= shape_.width) continue;
      const int source = from.permutation ? from.permutation[column] : column;
      x.at[kRun - 1] = input_at<1>(from, token, source, column).at[0];
    }
    return x;
  }

  // The input, or the remainders of its outlier blocks.
  XPU_LLM_INLINE void stage(const Source& from, int first_block, int blocks,
                            bool remainders) const {
    constexpr int kLanes = kBlock / kRun, kPerSubGroup = kSubGroup / kLanes;
    item_.barrier();
    XPU_LLM_NO_UNROLL
    for (int base = item_.sub_index * kPerSubGroup; base < blocks * Tokens;
         base += kSubGroups * kPerSubGroup) {
      const int lane = item_.unhoisted_lane(), index = base + lane / kLanes;
      const int first = (first_block + index / Tokens) * kBlock + lane % kLanes * kRun;
      Run x = input_run(from, index % Tokens, first);
      if constexpr (Product::kRounds) {
        if constexpr (Weight::kIsRotated) rotate_input(item_, lane, x.at);
        if (remainders) x = Product::remainder(item_, x, local_.limits[index % Tokens]);
      }
      Product::stage(item_, local_.staged, index, x);
    }
    item_.barrier();
  }

  // The staged steps from the first outlier to the last. A row's first chunk sets its limit.
  XPU_LLM_INLINE BlockRange outliers(int blocks, bool is_first_chunk) const {
    static_assert(kChunkBlocks >= kOutlierSample);
    // Each sub-group takes a token, so that no register holds a limit through the products.
    const int token = item_.uniform(item_.sub_index % Tokens), lane = item_.unhoisted_lane();
    const auto scale = [&](int b) { return Product::scale_at(local_.staged, b * Tokens + token); };
    const auto reduce = [&](auto own, auto merge) {
      return sycl::reduce_over_group(item_.sub, own, merge);
    };
    uint32_t log_sum = 0, nonzero = 0;
    XPU_LLM_NO_UNROLL
    for (int b = lane; b < smaller(blocks, kOutlierSample); b += kSubGroup) {
      log_sum += log_bits(scale(b));
      nonzero += log_bits(scale(b)) != 0;
    }
    const float sampled =
        outlier_limit(reduce(log_sum, sycl::plus<>()), reduce(nonzero, sycl::plus<>()));
    const float limit = is_first_chunk ? sampled : local_.limits[token];
    BlockRange own{blocks, 0};
    XPU_LLM_NO_UNROLL
    for (int b = lane; b < blocks; b += kSubGroup)
      if (scale(b) > limit) own = {smaller(own.begin, b & -kStep), (b & -kStep) + kStep};
    const auto joined = [&](BlockRange range) {
      return BlockRange{item_.uniform(reduce(range.begin, sycl::minimum<>())),
                        item_.uniform(reduce(range.end, sycl::maximum<>()))};
    };
    own = joined(own);
    if (item_.lane == 0 && item_.sub_index < Tokens) {
      if (is_first_chunk) local_.limits[token] = limit;
      local_.outliers[token] = own;
    }
    item_.barrier();
    return joined(local_.outliers[lane % Tokens]);
  }

  // This sub-group's share of the products of its tile, whose first row is `tile_row`. Returns
  // whether the input is still staged.
  XPU_LLM_INLINE bool multiply(const Source& from, int tile_row, bool is_staged,
                               float (&sums)[Tokens]) const {
    const int blocks = ceil_div(shape_.width, kStep * kBlock) * kStep;
    const int splits = 1 << shape_.split_bits;
    const int last_row = from.shape.rows - 1;
    const bool is_transposed = !kIsTile<Weight> && from.shape.transposed;
    const RowShape shape{shape_.width, item_.uniform(is_transposed ? from.shape.rows : 1),
                         shape_.aligned && !is_transposed};
    // Float weights have an address for each lane, which must hold no register through staging.
    const auto own_row = [&] {
      const int row = kIsTile<Weight> ? tile_row : tile_row + item_.unhoisted_lane();
      return row_start<Weight>(from.weight, smaller(row, last_row),
                               is_transposed ? 1 : shape_.width);
    };
    const int own = (item_.sub_index & (splits - 1)) * kStep, stride = splits * kStep;
    // These arrive while the input is staged.
    XPU_LLM_NO_UNROLL
    for (int i = 0; i < kStepsAhead; ++i)
      Product::template prefetch<Tokens>(item_, own_row(), own + i * stride, shape);
    XPU_LLM_UNROLL
    for (int t = 0; t < Tokens; ++t) sums[t] = 0;
    bool keeps_input = blocks <= kChunkBlocks;
    BlockRange again{0, 0};
    // After each chunk, the stretch of it that has outliers comes again, as their remainders.
    for (int next = 0; next < blocks || again.begin < again.end;) {
      const bool remainders = again.begin < again.end;
      const int first = item_.uniform(remainders ? next - kChunkBlocks + again.begin : next);
      const int count = item_.uniform(remainders ? again.end - again.begin
                                                 : smaller(kChunkBlocks, blocks - next));
      next += remainders ? 0 : kChunkBlocks;
      keeps_input &= !remainders;
      again = {0, 0};
      if (!is_staged) stage(from, first, count, remainders);
      if constexpr (Product::kRounds) {
        if (!is_staged && !remainders) again = outliers(count, first == 0);
      }
      const auto* row = own_row();
      XPU_LLM_NO_UNROLL
      for (int b = own; b < count; b += stride) {
        // The mask changes nothing, but tells the compiler that a step's blocks share a header.
        const uint32_t block = (first + b) & -kStep;
        Product::template prefetch<Tokens>(item_, row, block + kStepsAhead * stride, shape);
        Product::add_step(item_, row, block, shape, local_.staged, b * Tokens, sums);
      }
    }
    return keeps_input;
  }

  // Adds up the shares of one token. Only a tile's first sub-group gets the total.
  XPU_LLM_INLINE float total_of(float share) const {
    if (shape_.split_bits == 0) return share;
    item_.barrier();
    local_.sums[item_.sub_index][item_.lane] = share;
    item_.barrier();
    const int splits = 1 << shape_.split_bits;
    if ((item_.sub_index & (splits - 1)) == 0) {
      for (int i = 1; i < splits; ++i) share += local_.sums[item_.sub_index + i][item_.lane];
    }
    return share;
  }

  // Takes the first, and moves the rest up. A loop over tokens then needs no unrolling, whose
  // copies of each condition would crowd the products out of the registers.
  static XPU_LLM_INLINE float shift(float (&values)[Tokens]) {
    const float first = values[0];
    XPU_LLM_UNROLL
    for (int t = 1; t < Tokens; ++t) values[t - 1] = values[t];
    return first;
  }

  XPU_LLM_INLINE void compute() const {
    if (shape_.norm.kind != NormKind::none)
      measure_rows(
          item_, shape_.norm, shape_.width, shape_.aligned,
          [&](int token) { return input_row(token); }, local_.partial, local_.statistics);

    const int group = item_.group % shape_.groups;
    const int segment = (group >= shape_.second.first_group) + (group >= shape_.third.first_group);
    const GemvSegmentShape own = source(segment).shape;
    const int tile =
        ((group - own.first_group) * kSubGroups + item_.sub_index) >> shape_.split_bits;
    const int row = tile * kTileRows + item_.lane;
    const bool writes = row < own.rows && (item_.sub_index & ((1 << shape_.split_bits) - 1)) == 0;
    const bool shares_input =
        args_.column_scale0 == args_.column_scale1 && args_.permutation0 == args_.permutation1;
    bool is_staged = false;

    XPU_LLM_NO_UNROLL
    for (int pass = 0; pass <= shape_.gated; ++pass) {
      const Source from = source(segment + pass);
      float sums[Tokens];
      is_staged = multiply(from, tile * kTileRows, is_staged, sums) && shares_input;
      const float bias = writes && from.bias
                             ? element(from.bias, from.shape.bias_dtype, expert_ * own.rows + row)
                             : 0.0f;
      XPU_LLM_NO_UNROLL
      for (int t = 0; t < Tokens; ++t) {
        const float y = total_of(shift(sums)) + bias;
        float& result = local_.results[t][item_.index];
        result = pass ? result * y : activate(shape_.activation, y);
      }
    }

    XPU_LLM_NO_UNROLL
    for (int t = 0; writes && t < tokens_; ++t) {
      float& out =
          args_.output[row_offset(first_token_ + t, shape_.output_width) + own.first_column + row];
      const float y = local_.results[t][item_.index] * shape_.scale;
      out = shape_.combine == Combine::store ? y
            : shape_.combine == Combine::add ? out + y
                                             : out * y;
    }
  }

  const Arguments& args_;
  const GemvShape& shape_;
  const Item& item_;
  Local& local_;
  const int first_token_;
  const int tokens_;
  const bool is_routed_;
  const int first_input_;
  const uint32_t expert_;
};

}  // namespace xpu_llm
