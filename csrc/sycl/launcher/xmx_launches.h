// The launches of an op that Python has chosen the XMX units for.
#pragma once

#include "sycl/launcher/launches.h"
#include "sycl/xmx_arguments.h"

namespace xpu_llm {

// With no `lanes`, or for an op that these kernels cannot read, it launches the usual ones.
template <class Sink>
class XmxLaunches : Launches<Sink> {
  using Usual = Launches<Sink>;
  using Usual::data;
  using Usual::sink_;
  using Usual::step_;

 public:
  XmxLaunches(Sink& sink, const Step& step, int sub_groups, int lanes)
      : Usual(sink, step, sub_groups), lanes_(lanes) {}

  using Usual::operator();

  void operator()(const LinearOp& op) const {
    bool serves = lanes_ != 0;
    for (int i = 0; serves && i < op.segment_count; ++i)
      serves = can_read(op.segments[i], op.input.width);
    if (!serves) return Usual::operator()(op);
    linear(op, step_.tokens, round_up(step_.tokens, kDpasRows), Scratch(step_), {});
  }

  void operator()(const ExpertLinearOp& op) const {
    const Stack& stack = op.experts;
    if (!lanes_ || !can_read(stack.first, stack.columns) || stack.count > kMostSortedExperts ||
        stack.data_stride % 16 || larger(stack.data_stride, stack.column_scale_stride) > INT32_MAX)
      return Usual::operator()(op);
    const int chosen = op.chosen, choices = this->size({0, chosen});
    // The host never learns the choices, so these are for the worst of them.
    const int used = smaller(stack.count, choices), tiles = choices / kGemmTokens + used;
    const int rows = round_up(choices + used * (kDpasRows - 1), kDpasRows);
    Scratch scratch(step_);
    const SortChoices<> sort{data(op.routes),
                             scratch.template take<int32_t>(choices),
                             scratch.template take<int32_t>(rows),
                             scratch.template take<ExpertTile>(tiles),
                             {choices, chosen, stack.count, tiles}};
    sink_(named("sort"), 1, sort);

    LinearOp each{};
    each.segments[0] = stack.first;
    each.segment_count = 1;
    each.input = {op.input.index, stack.columns};
    each.output = {op.output.index, stack.first.rows};
    each.scale = 1;
    const ExpertShape shape{stack.count, chosen, op.input.width == stack.columns ? chosen : 1,
                            static_cast<uint32_t>(stack.data_stride),
                            static_cast<uint32_t>(stack.column_scale_stride)};
    linear(each, choices, rows, scratch, {sort, shape});
  }

  void operator()(const AttentionOp& op) const {
    const KvLayer& kv = step_.layers[op.layer];
    if (!lanes_ || !can_read(op, kv)) return Usual::operator()(op);
    const int dim = op.heads.dim, widest = dim <= 128 ? 128 : 256;
    const int rows = step_.max_queries * (op.heads.queries / op.heads.keys);
    const int row_tiles = ceil_div(rows, flash_columns(widest) * lanes_);
    const int64_t pieces = int64_t{step_.sequences} * op.heads.keys * row_tiles;
    const int64_t heads = int64_t{step_.tokens} * op.heads.queries;

    // Split the keys until the device is full, but no finer than into whole tiles. A prompt has
    // rows enough without that.
    const int keys = op.window ? smaller(op.window, step_.max_length) : step_.max_length;
    const int64_t wanted = step_.max_queries > kMostSplitQueries
                               ? 1
                               : ceil_div<int64_t>(threads(), pieces * kFlashSubGroups);
    const int64_t room = step_.workspace_floats / (heads * (dim + 2));
    const int spans = static_cast<int>(
        larger<int64_t>(1, smaller(smaller(wanted, room), int64_t{ceil_div(keys, kFlashKeys)})));

    const FlashShape shape{step_.mask_sequence_stride,
                           op.queries.width,
                           op.window,
                           op.causal,
                           spans,
                           row_tiles,
                           op.sinks.dtype,
                           op.scale,
                           op.softcap,
                           false};
    const auto launch = [&](auto form) {
      sink_(named("attention_" + name_of(kv.dtype) + "_" + std::to_string(widest)), pieces * spans,
            decltype(form){data(op.queries),
                           spans > 1 ? step_.workspace : data(op.output),
                           bytes(kv.keys.data),
                           bytes(kv.values.data),
                           kv.keys.scales,
                           kv.values.scales,
                           kv.key_spreads,
                           kv.key_centers,
                           step_.starts,
                           step_.lengths,
                           step_.block_table,
                           step_.mask,
                           bytes(op.sinks.data),
                           this->cache_shape(kv, op.heads),
                           shape,
                           {},
                           {},
                           {},
                           {},
                           {},
                           {},
                           {}});
    };
    lanes_ == 8 ? launch(FlashAttention<void, 8>{}) : launch(FlashAttention<void, 16>{});
    if (spans > 1)
      sink_("reduce_splits", heads, ReduceSplits<>{step_.workspace, data(op.output), dim, spans});
  }

 private:
  static constexpr int kMostSplitQueries = 16;

  // Hands out parts of the workspace. src/xpu_llm/backends/sycl/xmx.py makes it large enough.
  class Scratch {
   public:
    explicit Scratch(const Step& step)
        : next_(reinterpret_cast<uintptr_t>(step.workspace)),
          end_(next_ + sizeof(float) * step.workspace_floats) {}

    template <class T>
    T* take(int64_t count) {
      const uintptr_t start = round_up<uintptr_t>(next_, alignof(T));
      next_ = start + sizeof(T) * count;
      if (next_ > end_) throw std::invalid_argument("the workspace is too small");
      return reinterpret_cast<T*>(start);
    }

   private:
    uintptr_t next_, end_;
  };

  // All zeros for a plain linear.
  struct Sorted {
    SortChoices<> sort;
    ExpertShape experts;
  };

  std::string named(const std::string& kernel) const {
    return "xmx" + std::to_string(lanes_) + "_" + kernel;
  }

  // With twice the registers each, half as many run at once.
  int threads() const { return ceil_div(this->sub_groups_, 2); }

  static bool can_read(const Segment& segment, int width) {
    return segment.format > Format::bf16 || (segment.format != Format::f32 && !segment.transposed &&
                                             width % kBlock == 0 && all_aligned({segment.data}));
  }

  bool can_read(const AttentionOp& op, const KvLayer& kv) const {
    const int dim = op.heads.dim;
    return !uses_positions(op) && step_.mask_query_stride == 0 && dim <= kMaxAlignedHeadDim &&
           dim % kDpasDepth == 0 && op.queries.width % 4 == 0 &&
           all_aligned({data(op.queries), kv.key_centers, kv.key_spreads}) &&
           Usual::takes_wide_loads(kv.keys, kv.dtype, dim) &&
           Usual::takes_wide_loads(kv.values, kv.dtype, dim);
  }

  static bool share_input(const Segment& a, const Segment& b) {
    return a.column_scale == b.column_scale && a.permutation == b.permutation &&
           is_rotated(a.format) == is_rotated(b.format) &&
           (a.format == b.format || smaller(a.format, b.format) > Format::bf16);
  }

  // One launch stages the input, and one follows for each run of segments that share a format.
  void linear(const LinearOp& op, int tokens, int plane_rows, Scratch scratch,
              const Sorted& sorted) const {
    Segment planes[kMaxSegments] = {};
    int plane_of[kMaxSegments] = {}, count = 0;
    for (int i = 0; i < op.segment_count; ++i) {
      while (plane_of[i] < count && !share_input(planes[plane_of[i]], op.segments[i]))
        ++plane_of[i];
      if (plane_of[i] == count) planes[count++] = op.segments[i];
    }
    const int64_t rows = int64_t{count} * plane_rows;
    const StageInput<> stage{
        data(op.input),
        scratch.template take<StagedBlock>(rows / kDpasRows * ceil_div(op.input.width, kBlock)),
        scratch.template take<float>(rows),
        bytes(op.norm.weight.data),
        bytes(op.norm.bias.data),
        planes[0].column_scale,
        planes[1].column_scale,
        planes[2].column_scale,
        planes[0].permutation,
        planes[1].permutation,
        planes[2].permutation,
        sorted.sort.routes,
        sorted.sort.row_of_choice,
        {shape_of(op.norm), sorted.experts, tokens, op.input.width, plane_rows, planes[0].format,
         planes[1].format, planes[2].format,
         op.input.width % 4 == 0 && all_aligned({data(op.input)})}};
    sink_(named("stage"), int64_t{count} * tokens, stage);
    for (int first = 0, end = 1; first < op.segment_count; first = end++) {
      while (end < op.segment_count && op.segments[end].format == op.segments[first].format) ++end;
      gemm(op, first, end, plane_of, stage, sorted.sort);
    }
  }

  void gemm(const LinearOp& op, int first, int end, const int* plane_of, const StageInput<>& stage,
            const SortChoices<>& sort) const {
    const int tokens = stage.shape.tokens, own_rows = kGemmColumns * lanes_;
    const int with_own_groups = op.gated ? 1 : end - first;
    Segment s[kMaxSegments] = {};
    for (int i = 0; i < end - first; ++i) s[i] = op.segments[first + i];
    int64_t row_parts = 0;
    for (int i = 0; i < end - first; ++i) row_parts += ceil_div(s[i].rows, own_rows);

    GemmShape shape{};
    // Up to 96 tokens are in one work-group, which then alone reads its rows' weights.
    const int token_parts = sort.tiles ? sort.shape.tiles : ceil_div(tokens, kGemmTokens);
    shape.token_bits = sort.tiles || token_parts == 1         ? 0
                       : token_parts == 3 || token_parts == 4 ? 2
                                                              : 1;
    shape.token_tiles = ceil_div(token_parts, 1 << shape.token_bits);
    // A work-group has as many rows as it can, and splits its blocks only to fill the device.
    int group_rows = Gemm<>::kItems * kGemmColumns >> (shape.token_bits + op.gated);
    while (group_rows > own_rows && (row_parts * token_parts << shape.split_bits) < threads() &&
           (2 << shape.split_bits) <= ceil_div(op.input.width, kBlock)) {
      ++shape.split_bits;
      group_rows /= 2;
    }

    int column = op.first_column, groups = 0;
    for (int i = 0; i < first; ++i) column += op.segments[i].rows;
    GemmSegmentShape* const shapes[] = {&shape.first, &shape.second, &shape.third};
    for (int i = 0; i < kMaxSegments; ++i) {
      *shapes[i] = {s[i].rows, column, groups, plane_of[smaller(first + i, end - 1)],
                    s[i].bias.dtype};
      column += s[i].rows;
      if (i < with_own_groups) groups += ceil_div(s[i].rows, group_rows);
    }
    shape.gated = op.gated;
    shape.tokens = tokens;
    shape.width = op.input.width;
    shape.output_width = op.output.width;
    shape.plane_rows = stage.shape.plane_rows;
    shape.expert_stride = stage.shape.experts.data_stride;
    shape.activation = op.activation;
    shape.combine = op.combine;
    shape.scale = op.scale;
    sink_(named("gemm_" + name_of(s[0].format)), int64_t{groups} * shape.token_tiles,
          Gemm<>{stage.staged, stage.row_scales, data(op.output), bytes(s[0].data),
                 bytes(s[1].data), bytes(s[2].data), bytes(s[0].bias.data), bytes(s[1].bias.data),
                 bytes(s[2].bias.data), sort.tiles, sort.choice_of_row, shape});
  }

  const int lanes_;
};

}  // namespace xpu_llm
