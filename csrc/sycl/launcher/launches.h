// Turns each op into kernel launches: which kernel, over how many work-groups, with what arguments.
// A Sink takes them as sink(name, groups, arguments).
#pragma once

#include <cstdint>
#include <initializer_list>
#include <stdexcept>
#include <string>

#include "sycl/arguments.h"
#include "sycl/latent_arguments.h"
#include "sycl/recurrent_arguments.h"

namespace xpu_llm {

inline std::string name_of(Format format) {
#define XPU_LLM_NAME(name, ...) #name,
  static const char* const kNames[] = {"fp32", "fp16", "bf16", XPU_LLM_TILE_FORMATS(XPU_LLM_NAME)};
#undef XPU_LLM_NAME
  return kNames[static_cast<int>(format)];
}

inline std::string name_of(DType dtype) {
  static const char* const kNames[] = {"fp32", "fp16", "bf16", "e4m3", "e5m2", "int8"};
  return kNames[static_cast<int>(dtype)];
}

inline bool all_aligned(std::initializer_list<const void*> pointers) {
  for (const void* pointer : pointers)
    if (reinterpret_cast<uintptr_t>(pointer) % 16) return false;
  return true;
}

inline const uint8_t* bytes(const void* data) { return static_cast<const uint8_t*>(data); }
inline uint8_t* bytes(void* data) { return static_cast<uint8_t*>(data); }

inline NormShape shape_of(const Norm& norm) {
  return {norm.kind, norm.weight.dtype, norm.bias.dtype, norm.eps, norm.weight_offset};
}

template <class Sink>
void decode_rows(Sink& sink, const Segment& table, const int64_t* ids, void* output,
                 int64_t* bad_id, DecodeRowsShape shape) {
  if (!all_aligned({output})) throw std::invalid_argument("an output buffer is misaligned");
  const int64_t pieces = int64_t{ceil_div(shape.rows, kSubGroup)} * ceil_div(shape.width, kBlock);
  sink("decode_rows_" + name_of(table.format),
       ceil_div<int64_t>(pieces, DecodeRows<>::kItems / kSubGroup),
       DecodeRows<>{bytes(table.data), table.column_scale, ids, bytes(output), bad_id, shape});
}

template <class Sink>
class Launches {
 public:
  // `sub_groups` is how many the device runs at once.
  Launches(Sink& sink, const Step& step, int sub_groups)
      : sink_(sink), step_(step), sub_groups_(sub_groups) {}

  void operator()(const EmbedOp& op) const {
    decode_rows(sink_, op.table, step_.ids, data(op.output), step_.bad_id,
                {step_.tokens, op.table.rows, op.output.width, DType::f32});
  }

  void operator()(const RopeTableOp& op) const {
    const RopeTableShape shape{shape_of(step_), op.output.width / 2, step_.position_axes,
                               op.frequencies.dtype, op.scale};
    sink_("rope_table", step_.tokens,
          RopeTable<>{bytes(op.frequencies.data), step_.position_axes > 1 ? op.axes : nullptr,
                      step_.positions, step_.starts, step_.lengths, data(op.output), shape});
  }

  void operator()(const NormalizeOp& op) const {
    const NormalizeShape shape{shape_of(op.norm),    op.input.width, op.groups, op.group_width,
                               op.groups_share_norm, op.adds,        op.scale};
    sink_("normalize", int64_t{step_.tokens} * op.groups,
          Normalize<>{data(op.input) + op.first_column, bytes(op.norm.weight.data),
                      bytes(op.norm.bias.data), data(op.output) + op.first_column, shape});
  }

  void operator()(const GateOp& op) const {
    const GateShape shape{size(op.output),
                          op.output.width / op.groups,
                          op.interleaved,
                          op.activation,
                          limit_of(op),
                          op.up_offset,
                          op.input.width != op.output.width};
    sink_("gate", ceil_div<int64_t>(shape.outputs, Gate<>::kItems),
          Gate<>{data(op.input), data(op.output), shape});
  }

  void operator()(const GatherOp& op) const {
    const GatherShape shape{size(op.output), op.input.width, op.output.width, op.run,
                            op.activation,   op.combine,     op.broadcasts};
    sink_("gather", ceil_div<int64_t>(shape.outputs, Gather<>::kItems),
          Gather<>{data(op.input), op.starts, data(op.output), shape});
  }

  void operator()(const CausalConvOp& op) const {
    const Recurrent& state = step_.layers[op.layer].recurrent;
    const CausalConvShape shape{step_.mask_sequence_stride,
                                shape_of(step_),
                                op.input.width,
                                op.output.width,
                                op.taps,
                                state.input_count,
                                op.weight.dtype,
                                op.bias.dtype,
                                state.dtype,
                                op.activation};
    sink_("causal_conv", int64_t{step_.sequences} * ceil_div(op.output.width, CausalConv<>::kItems),
          CausalConv<>{data(op.input) + op.first_column, data(op.output), bytes(op.weight.data),
                       bytes(op.bias.data), bytes(state.inputs), step_.starts, step_.lengths,
                       step_.slots, last_mask_row(step_), shape});
  }

  void operator()(const DeltaRuleOp& op) const {
    if (op.heads.key_dim > DeltaRule<>::kItems) throw std::invalid_argument("a key is too wide");
    const Recurrent& state = step_.layers[op.layer].recurrent;
    const DeltaRuleShape shape{step_.mask_sequence_stride,
                               shape_of(step_),
                               op.heads,
                               state.history_length,
                               state.slots,
                               op.a_log.dtype,
                               op.dt_bias.dtype,
                               op.decays_rows,
                               op.beta_scale,
                               op.lowest_decay};
    sink_("delta_rule",
          int64_t{step_.sequences} * op.heads.values * ceil_div(op.heads.value_dim, kSubGroup),
          DeltaRule<>{data(op.qkv), data(op.gates), data(op.output), bytes(op.a_log.data),
                      bytes(op.dt_bias.data), state.matrices, state.history, step_.starts,
                      step_.lengths, step_.slots, last_mask_row(step_), shape});
  }

  void operator()(const SelectiveScanOp& op) const {
    if (op.heads.state_dim > kMaxScanState) throw std::invalid_argument("a state is too wide");
    const Recurrent& state = step_.layers[op.layer].recurrent;
    const SelectiveScanShape shape{step_.mask_sequence_stride,
                                   shape_of(step_),
                                   op.heads,
                                   op.steps.width,
                                   state.history_length,
                                   state.slots,
                                   op.a_log.dtype,
                                   op.dt_bias.dtype,
                                   op.skip.dtype};
    sink_(
        "selective_scan",
        int64_t{step_.sequences} * ceil_div(op.output.width, SelectiveScan<>::kItems / kSubGroup),
        SelectiveScan<>{data(op.xbc), data(op.steps), data(op.output), bytes(op.a_log.data),
                        bytes(op.dt_bias.data), bytes(op.skip.data), state.matrices, state.history,
                        step_.starts, step_.lengths, step_.slots, last_mask_row(step_), shape});
  }

  void operator()(const ScaleOp& op) const {
    sink_("scale_columns", ceil_div<int64_t>(size(op.output), Scale<>::kItems),
          Scale<>{data(op.output), bytes(op.factors.data), op.factors.dtype, size(op.output),
                  op.output.width, op.run, op.scale});
  }

  void operator()(const RotateOp& op) const {
    const RotateShape shape{shape_of(op.norm), op.output.width,     op.count,       op.dim,
                            op.skipped,        op.angles.width / 2, op.interleaved, op.separates};
    sink_("rotate_heads", int64_t{step_.tokens} * op.count,
          Rotate<>{data(op.output), data(op.angles), bytes(op.norm.weight.data),
                   bytes(op.norm.bias.data), shape});
  }

  void operator()(const LatentAppendOp& op) const {
    const KvLayer& kv = step_.layers[op.layer];
    sink_("latent_append", int64_t{step_.tokens} * 2,
          LatentAppend<>{data(op.input), bytes(kv.keys.data), bytes(kv.values.data), kv.keys.scales,
                         kv.values.scales, kv.key_centers, kv.key_spreads, step_.starts,
                         step_.lengths, step_.block_table, cache_shape(kv, op.heads), op.heads});
  }

  void operator()(const LatentAttentionOp& op) const {
    const KvLayer& kv = step_.layers[op.layer];
    const int dim = op.heads.latent_dim;
    const auto can_read = [&](const Pages& pages, int width, int widest) {
      const int64_t bytes = smaller(16, kLatentRun * size_of(kv.dtype));
      const int64_t sizes = width | pages.strides.page | pages.strides.slot;
      return width <= widest && sizes % kLatentRun == 0 &&
             reinterpret_cast<uintptr_t>(pages.data) % bytes == 0;
    };
    if (!can_read(kv.keys, dim, kMaxLatent) ||
        !can_read(kv.values, op.heads.rope_dim, kMaxLatentRope))
      throw std::invalid_argument("a latent cache is too wide, or misaligned");
    const int64_t pieces = int64_t{step_.tokens} * ceil_div(op.heads.queries, kLatentRows);
    const int64_t heads = int64_t{step_.tokens} * op.heads.queries;
    const int spans = spans_for(pieces, step_.max_length, heads, dim);
    const LatentAttentionShape shape{step_.mask_sequence_stride,
                                     step_.mask_query_stride,
                                     op.heads,
                                     op.queries.width,
                                     spans,
                                     op.scale};
    sink_("latent_attention_" + name_of(kv.dtype), pieces * spans,
          LatentAttention<>{data(op.absorbed), data(op.queries), data(op.query_scales),
                            spans > 1 ? step_.workspace : data(op.output), bytes(kv.keys.data),
                            bytes(kv.values.data), kv.keys.scales, kv.values.scales, kv.key_centers,
                            kv.key_spreads, step_.starts, step_.lengths, step_.block_table,
                            step_.mask, cache_shape(kv, op.heads), shape});
    if (spans > 1)
      sink_("reduce_splits", heads, ReduceSplits<>{step_.workspace, data(op.output), dim, spans});
  }

  void operator()(const SampleOp& op) const {
    sink_("sample", step_.tokens,
          Sample<>{data(op.logits), data(op.settings), data(op.counts), data(op.mask),
                   data(op.output), step_.ids, op.logits.width, op.precision});
  }

  void operator()(const RouteOp& op) const {
    const RouteShape shape{op.logits.width,
                           op.output.width / 2,
                           op.routing.bias.dtype,
                           op.routing.scoring,
                           op.routing.groups,
                           op.routing.open_groups,
                           op.routing.normalizes,
                           ranks_logits(op.routing),
                           op.routing.groups_rank_by_best,
                           op.routing.expert_scales.dtype,
                           op.routing.scale};
    sink_("route", step_.tokens,
          Route<>{data(op.logits), bytes(op.routing.bias.data),
                  bytes(op.routing.expert_scales.data), data(op.output), shape});
  }

  void operator()(const MixOp& op) const {
    const MixShape shape{size(op.output),  op.output.width, op.input.width / op.output.width,
                         op.weights.width, op.adds,         op.scale};
    sink_("mix", ceil_div<int64_t>(shape.outputs, Mix<>::kItems),
          Mix<>{data(op.input), data(op.weights), data(op.output), shape});
  }

  void operator()(const ExpertLinearOp& op) const {
    if (larger(op.experts.data_stride, op.experts.column_scale_stride) > UINT32_MAX)
      throw std::invalid_argument("an expert is over 4 GB");
    const int chosen = op.chosen;
    LinearOp linear{};
    linear.segments[0] = op.experts.first;
    linear.input = {op.input.index, op.experts.columns};
    linear.output = {op.output.index, op.experts.first.rows};
    linear.scale = 1;
    gemv(linear, 0, 1, data(op.routes),
         {op.experts.count, chosen, op.input.width == op.experts.columns ? chosen : 1,
          static_cast<uint32_t>(op.experts.data_stride),
          static_cast<uint32_t>(op.experts.column_scale_stride)});
  }

  // One launch for each run of segments that share a format.
  void operator()(const LinearOp& op) const {
    for (int first = 0, end = 1; first < op.segment_count; first = end++) {
      while (end < op.segment_count && op.segments[end].format == op.segments[first].format) ++end;
      gemv(op, first, end);
    }
  }

  void operator()(const RopeAppendOp& op) const {
    const KvLayer& kv = step_.layers[op.layer];
    const Norm &query = op.query_norm, &key = op.key_norm;
    const RopeShape shape{shape_of(query), shape_of(key), op.angles.width / 2, op.interleaved};
    sink_(
        "rope_append", int64_t{step_.tokens} * (op.heads.queries + 2 * op.heads.keys),
        RopeAppend<>{data(op.qkv), data(op.angles), data(op.query_scales), bytes(query.weight.data),
                     bytes(query.bias.data), bytes(key.weight.data), bytes(key.bias.data),
                     bytes(kv.keys.data), bytes(kv.values.data), kv.keys.scales, kv.values.scales,
                     kv.key_centers, kv.key_spreads, step_.starts, step_.lengths, step_.block_table,
                     cache_shape(kv, op.heads), shape});
  }

  void operator()(const AttentionOp& op) const {
    const KvLayer& kv = step_.layers[op.layer];
    const int dim = op.heads.dim, group = heads_together(op);
    if (dim > kMaxHeadDim) throw std::invalid_argument("a head is wider than 512 channels");
    const bool aligned = dim <= kMaxAlignedHeadDim && takes_wide_loads(kv.keys, kv.dtype, dim) &&
                         takes_wide_loads(kv.values, kv.dtype, dim);
    const bool bends = op.softcap != 0 || op.sinks.data || uses_positions(op);
    const int rows = !aligned || group == 1 ? 1 : bends ? kMostBentRows : group <= 4 ? 4 : 8;
    const int64_t pieces =
        int64_t{step_.tokens} * (op.heads.queries / group) * ceil_div(group, rows);
    const int64_t heads = int64_t{step_.tokens} * op.heads.queries;
    const int keys = op.window ? smaller(op.window, step_.max_length) : step_.max_length;
    const int spans = spans_for(pieces, keys, heads, dim);

    const AttentionShape shape{step_.mask_sequence_stride,
                               step_.mask_query_stride,
                               op.queries.width,
                               op.window,
                               op.causal,
                               spans,
                               group,
                               op.blocks,
                               op.sinks.dtype,
                               op.slopes.dtype,
                               op.scale,
                               op.softcap};
    const float* centers = op.softcap != 0 || op.sinks.data ? kv.key_centers : nullptr;
    sink_(
        "attention_" + name_of(kv.dtype) + "_" + (aligned ? std::to_string(rows) : "any"),
        pieces * spans,
        Attention<>{data(op.queries), spans > 1 ? step_.workspace : data(op.output),
                    bytes(kv.keys.data), bytes(kv.values.data), kv.keys.scales, kv.values.scales,
                    kv.key_spreads, centers, step_.starts, step_.lengths, step_.block_table,
                    uses_positions(op) ? step_.key_positions : nullptr, step_.mask,
                    bytes(op.sinks.data), bytes(op.slopes.data), cache_shape(kv, op.heads), shape});
    if (spans > 1)
      sink_("reduce_splits", heads, ReduceSplits<>{step_.workspace, data(op.output), dim, spans});
  }

 protected:
  float* data(Buffer buffer) const { return buffer.width ? step_.buffers[buffer.index] : nullptr; }

  int32_t size(Buffer buffer) const {
    const int64_t floats = int64_t{step_.tokens} * buffer.width;
    if (floats > INT32_MAX) throw std::invalid_argument("a launch is too large");
    return static_cast<int32_t>(floats);
  }

  static bool takes_wide_loads(const Pages& pages, DType dtype, int dim) {
    const int64_t run = is_code(dtype) ? 16 : 8;
    const int64_t strides = pages.strides.page | pages.strides.head | pages.strides.slot;
    return all_aligned({pages.data}) && dim % run == 0 && strides * size_of(dtype) % 16 == 0;
  }

  CacheShape cache_shape(const KvLayer& kv, Heads heads) const {
    const auto narrow = [&](Strides strides) {
      const int64_t reach = (kv.page_count - 1) * strides.page + (heads.keys - 1) * strides.head +
                            (kv.page_size - 1) * strides.slot + heads.dim;
      if (reach >= int64_t{UINT32_MAX})
        throw std::invalid_argument("a cache layer has over 2^32 elements; use a smaller batch");
      return NarrowStrides{static_cast<uint32_t>(strides.page), static_cast<uint32_t>(strides.head),
                           static_cast<uint32_t>(strides.slot)};
    };
    return {narrow(kv.keys.strides),
            narrow(kv.values.strides),
            narrow(kv.keys.scale_strides),
            narrow(kv.values.scale_strides),
            shape_of(step_),
            heads,
            kv.dtype,
            kv.page_size,
            kv.first,
            step_.table_width};
  }

  CacheShape cache_shape(const KvLayer& kv, LatentHeads heads) const {
    return cache_shape(kv,
                       Heads{heads.queries, 1, larger(heads.latent_dim, heads.rope_dim), false});
  }

  // Split the keys until the device is full, but no finer than into whole tiles.
  int spans_for(int64_t pieces, int keys, int64_t heads, int dim) const {
    constexpr int kTile = Attention<>::kItems;
    const int64_t wanted = ceil_div<int64_t>(sub_groups_, pieces * (kTile / kSubGroup));
    const int64_t room = step_.workspace_floats / (heads * (dim + 2));
    return static_cast<int>(
        larger<int64_t>(1, smaller(smaller(wanted, room), int64_t{ceil_div(keys, kTile)})));
  }

  // Each work-group stages the whole input, so it should get as many tiles as it can. Give it
  // fewer, with their blocks split over its sub-groups, only to fill half of the device.
  int split_bits(int64_t tiles, int blocks) const {
    int bits = 0;
    while ((kSubGroup << bits) < Gemv<>::kItems && (tiles << bits) < sub_groups_ / 2 &&
           (2 << bits) <= blocks)
      ++bits;
    return bits;
  }

  void gemv(const LinearOp& op, int first, int end, const float* routes = nullptr,
            ExpertShape experts = {}) const {
    const int all_tokens = step_.tokens * (experts.count ? experts.chosen : 1);
    const int tokens = experts.count || all_tokens == 1 ? 1 : all_tokens <= 4 ? 4 : 8;
    const int token_groups = ceil_div(all_tokens, tokens);
    const int with_own_groups = op.gated ? 1 : end - first;
    Segment s[kMaxSegments] = {};
    int64_t tiles = 0;
    for (int i = 0; i < end - first; ++i) s[i] = op.segments[first + i];
    for (int i = 0; i < with_own_groups; ++i) tiles += ceil_div(s[i].rows, kTileRows);

    GemvShape shape{};
    shape.split_bits = split_bits(tiles * token_groups, ceil_div(op.input.width, kBlock));
    shape.aligned = op.input.width % 8 == 0 && experts.data_stride % 16 == 0 &&
                    experts.column_scale_stride % 4 == 0 &&
                    all_aligned({data(op.input), op.norm.weight.data, op.norm.bias.data});
    int column = op.first_column;
    for (int i = 0; i < first; ++i) column += op.segments[i].rows;
    GemvSegmentShape* const shapes[] = {&shape.first, &shape.second, &shape.third};
    for (int i = 0; i < kMaxSegments; ++i) {
      *shapes[i] = {s[i].rows, column, shape.groups, s[i].bias.dtype, s[i].transposed};
      shape.aligned &= all_aligned({s[i].data, s[i].column_scale});
      column += s[i].rows;
      if (i < with_own_groups)
        shape.groups += ceil_div(s[i].rows, Gemv<>::kItems >> shape.split_bits);
    }
    shape.norm = shape_of(op.norm);
    shape.tokens = all_tokens;
    shape.scale = op.scale;
    shape.experts = experts;
    shape.width = op.input.width;
    shape.output_width = op.output.width;
    shape.gated = op.gated;
    shape.activation = op.activation;
    shape.combine = op.combine;
    sink_("gemv_" + name_of(s[0].format) + "_" + std::to_string(tokens),
          int64_t{shape.groups} * token_groups,
          Gemv<>{data(op.input), data(op.output), bytes(op.norm.weight.data),
                 bytes(op.norm.bias.data), bytes(s[0].data), bytes(s[1].data), bytes(s[2].data),
                 bytes(s[0].bias.data), bytes(s[1].bias.data), bytes(s[2].bias.data),
                 s[0].column_scale, s[1].column_scale, s[2].column_scale, s[0].permutation,
                 s[1].permutation, s[2].permutation, routes, shape});
  }

  Sink& sink_;
  const Step& step_;
  const int sub_groups_;
};

}  // namespace xpu_llm
