// Each kernel's arguments, for the kernels and the launcher alike.
//
// A functor's fields become the kernel's arguments, in order, and `each` lists them in that order.
// Every pointer is a field of its own: a GPU driver cannot see one that is inside a struct.
#pragma once

#include "scalars.h"

#ifdef SYCL_LANGUAGE_VERSION
#include <sycl/sycl.hpp>
#define XPU_LLM_KERNEL_BODY                                                                        \
  [[sycl::reqd_sub_group_size(kSubGroup)]] [[sycl::reqd_work_group_size(kItems)]] void operator()( \
      sycl::nd_item<1> item) const {                                                               \
    Body::run(*this, item);                                                                        \
  }
#else
#define XPU_LLM_KERNEL_BODY
#endif

namespace xpu_llm {

constexpr int kSubGroup = 16;

struct NormShape {
  NormKind kind;
  DType weight_dtype;
  DType bias_dtype;
  float eps;
  float weight_offset;
};

struct DecodeRowsShape {
  int32_t rows;
  int32_t table_rows;
  int32_t width;
  DType output_dtype;
};

// Writes rows of a weight as floats: those that `ids` names, or else the first ones.
template <class Body = void>
struct DecodeRows {
  static constexpr int kItems = 64;
  const uint8_t* table;
  const float* column_scale;
  const int64_t* ids;
  uint8_t* output;
  int64_t* bad_id;
  DecodeRowsShape shape;

  template <class F>
  void each(F f) const {
    f(table, column_scale, ids, output, bad_id, shape);
  }
  XPU_LLM_KERNEL_BODY
};

struct RopeTableShape {
  BatchShape batch;
  int32_t half;
  int32_t position_axes;
  DType dtype;
  float scale;
};

// A work-group for each token.
template <class Body = void>
struct RopeTable {
  static constexpr int kItems = 64;
  const uint8_t* frequencies;
  const int32_t* axes;
  const int64_t* positions;
  const int32_t* starts;
  const int32_t* lengths;
  float* output;
  RopeTableShape shape;

  template <class F>
  void each(F f) const {
    f(frequencies, axes, positions, starts, lengths, output, shape);
  }
  XPU_LLM_KERNEL_BODY
};

struct NormalizeShape {
  NormShape norm;
  int32_t row_width;
  int32_t groups;
  int32_t width;
  int32_t groups_share_norm;
  int32_t adds;
  float scale;
};

// A work-group for each token and group of columns.
template <class Body = void>
struct Normalize {
  static constexpr int kItems = 256;
  const float* input;
  const uint8_t* weight;
  const uint8_t* bias;
  float* output;
  NormalizeShape shape;

  template <class F>
  void each(F f) const {
    f(input, weight, bias, output, shape);
  }
  XPU_LLM_KERNEL_BODY
};

struct GateShape {
  int32_t outputs;
  int32_t width;  // of a group's output
  int32_t interleaved;
  Activation activation;
  float limit;
  float up_offset;
  int32_t has_ups;
};

// A work-item for each output.
template <class Body = void>
struct Gate {
  static constexpr int kItems = 128;
  const float* input;
  float* output;
  GateShape shape;

  template <class F>
  void each(F f) const {
    f(input, output, shape);
  }
  XPU_LLM_KERNEL_BODY
};

struct GatherShape {
  int32_t outputs;
  int32_t input_width;
  int32_t width;
  int32_t run;
  Activation activation;
  Combine combine;
  int32_t broadcasts;
};

// A work-item for each output.
template <class Body = void>
struct Gather {
  static constexpr int kItems = 128;
  const float* input;
  const int32_t* starts;
  float* output;
  GatherShape shape;

  template <class F>
  void each(F f) const {
    f(input, starts, output, shape);
  }
  XPU_LLM_KERNEL_BODY
};

// A work-group for each row.
template <class Body = void>
struct Sample {
  static constexpr int kItems = 256;
  float *logits, *settings, *counts;
  const float* mask;
  float* output;
  int64_t* ids;
  int32_t width;
  Precision precision;

  template <class F>
  void each(F f) const {
    f(logits, settings, counts, mask, output, ids, width, precision);
  }
  XPU_LLM_KERNEL_BODY
};

// A work-item for each output.
template <class Body = void>
struct Scale {
  static constexpr int kItems = 128;
  float* output;
  const uint8_t* factors;
  DType dtype;
  int32_t outputs, width, run;
  float scale;

  template <class F>
  void each(F f) const {
    f(output, factors, dtype, outputs, width, run, scale);
  }
  XPU_LLM_KERNEL_BODY
};

struct RouteShape {
  int32_t experts;
  int32_t chosen;
  DType bias_dtype;
  Scoring scoring;
  int32_t groups;
  int32_t open_groups;
  int32_t normalizes;
  int32_t ranks_logits;
  int32_t groups_rank_by_best;
  DType scales_dtype;
  float scale;
};

// A sub-group for each token.
template <class Body = void>
struct Route {
  static constexpr int kItems = kSubGroup;
  const float* logits;
  const uint8_t *bias, *expert_scales;
  float* output;
  RouteShape shape;

  template <class F>
  void each(F f) const {
    f(logits, bias, expert_scales, output, shape);
  }
  XPU_LLM_KERNEL_BODY
};

struct MixShape {
  int32_t outputs;
  int32_t width;
  int32_t parts;
  int32_t weights_width;
  int32_t adds;
  float scale;
};

// A work-item for each output.
template <class Body = void>
struct Mix {
  static constexpr int kItems = 128;
  const float *input, *weights;
  float* output;
  MixShape shape;

  template <class F>
  void each(F f) const {
    f(input, weights, output, shape);
  }
  XPU_LLM_KERNEL_BODY
};

// With experts, each of a token's choices counts as a token, and meets its own weights.
struct ExpertShape {
  int32_t count;
  int32_t chosen;
  int32_t choices_per_input;
  uint32_t data_stride;
  uint32_t column_scale_stride;
};

struct GemvSegmentShape {
  int32_t rows;
  int32_t first_column;  // of the output
  int32_t first_group;
  DType bias_dtype;
  int32_t transposed;
};

struct GemvShape {
  GemvSegmentShape first, second, third;
  NormShape norm;
  int32_t tokens;
  int32_t width;
  int32_t output_width;
  int32_t groups;      // for each group of tokens
  int32_t split_bits;  // 2 ** this many sub-groups share a tile of rows, and split its blocks
  int32_t gated;
  int32_t aligned;  // every row of the input, its vectors and float weights takes 16-byte loads
  Activation activation;
  Combine combine;
  float scale;
  ExpertShape experts;
};

// The linear op, for segments of one format.
template <class Body = void>
struct Gemv {
  static constexpr int kItems = 256;
  const float* input;
  float* output;
  const uint8_t *norm_weight, *norm_bias;
  const uint8_t *weight0, *weight1, *weight2;
  const uint8_t *bias0, *bias1, *bias2;
  const float *column_scale0, *column_scale1, *column_scale2;
  const int32_t *permutation0, *permutation1, *permutation2;
  const float* routes;  // for the kernels of one token only
  GemvShape shape;

  template <class F>
  void each(F f) const {
    f(input, output, norm_weight, norm_bias, weight0, weight1, weight2, bias0, bias1, bias2,
      column_scale0, column_scale1, column_scale2, permutation0, permutation1, permutation2, routes,
      shape);
  }
  XPU_LLM_KERNEL_BODY
};

// 32 bits, because an Arc A770 has no 64-bit integer unit. The launcher checks that they suffice.
struct NarrowStrides {
  uint32_t page, head, slot;

  uint32_t offset(Slot at, int head_index) const {
    return at.page * page + head_index * head + at.slot * slot;
  }
};

struct CacheShape {
  NarrowStrides keys, values, key_scales, value_scales;
  BatchShape batch;
  Heads heads;
  DType dtype;
  int32_t page_size;
  int32_t first;
  int32_t table_width;
};

struct RopeShape {
  NormShape query_norm, key_norm;
  int32_t half;
  int32_t interleaved;
};

// A sub-group for each token and each head of q, k and v.
template <class Body = void>
struct RopeAppend {
  static constexpr int kItems = kSubGroup;
  float* qkv;
  const float *angles, *query_scales;
  const uint8_t *query_weight, *query_bias, *key_weight, *key_bias;
  uint8_t *keys, *values;
  float *key_scales, *value_scales;
  const float *key_centers, *key_spreads;
  const int32_t *starts, *lengths, *block_table;
  CacheShape cache;
  RopeShape shape;

  template <class F>
  void each(F f) const {
    f(qkv, angles, query_scales, query_weight, query_bias, key_weight, key_bias, keys, values,
      key_scales, value_scales, key_centers, key_spreads, starts, lengths, block_table, cache,
      shape);
  }
  XPU_LLM_KERNEL_BODY
};

struct RotateShape {
  NormShape norm;
  int32_t row_width;
  int32_t count;
  int32_t dim;
  int32_t skipped;
  int32_t half;
  int32_t interleaved;
  int32_t separates;
};

// A sub-group for each token and head.
template <class Body = void>
struct Rotate {
  static constexpr int kItems = kSubGroup;
  float* output;
  const float* angles;
  const uint8_t *weight, *bias;
  RotateShape shape;

  template <class F>
  void each(F f) const {
    f(output, angles, weight, bias, shape);
  }
  XPU_LLM_KERNEL_BODY
};

// The widest head that the kernels with 16-byte loads take.
constexpr int kMaxAlignedHeadDim = 256;
// With more query heads at once, no registers are left for caps, sinks, slopes and block patterns.
constexpr int kMostBentRows = 4;

struct AttentionShape {
  int64_t mask_sequence_stride;
  int64_t mask_query_stride;
  int32_t query_width;
  int32_t window;
  int32_t causal;
  int32_t spans;
  int32_t heads_together;
  BlockPattern blocks;
  DType sinks_dtype;
  DType slopes_dtype;
  float scale;
  float softcap;
};

// A work-group for each token, KV head, few of that head's query heads, and span of the keys. With
// several spans, `output` gets each one's sums, largest score and total weight, for ReduceSplits.
template <class Body = void>
struct Attention {
  static constexpr int kItems = 128;
  const float* queries;
  float* output;
  const uint8_t *keys, *values;
  const float *key_scales, *value_scales, *key_spreads;
  const float* key_centers;  // null if the softmax ignores them
  const int32_t *starts, *lengths, *block_table, *key_positions;
  const uint8_t *mask, *sinks, *slopes;
  CacheShape cache;
  AttentionShape shape;

  template <class F>
  void each(F f) const {
    f(queries, output, keys, values, key_scales, value_scales, key_spreads, key_centers, starts,
      lengths, block_table, key_positions, mask, sinks, slopes, cache, shape);
  }
  XPU_LLM_KERNEL_BODY
};

// RopeAppend and then Attention, where each sequence has one token, and one work-group has all the
// query heads of a KV head. The work-group that reads the new key is then the only one to need it.
template <class Body = void>
struct RopeAttention {
  static constexpr int kItems = Attention<>::kItems;
  float *qkv, *output;
  const float *angles, *query_scales;
  const uint8_t *query_weight, *query_bias, *key_weight, *key_bias;
  uint8_t *keys, *values;
  float *key_scales, *value_scales;
  const float *key_centers, *key_spreads;
  const int32_t *starts, *lengths, *block_table, *key_positions;
  const uint8_t *mask, *sinks, *slopes;
  CacheShape cache;
  RopeShape rope;
  AttentionShape shape;

  template <class F>
  void each(F f) const {
    f(qkv, output, angles, query_scales, query_weight, query_bias, key_weight, key_bias, keys,
      values, key_scales, value_scales, key_centers, key_spreads, starts, lengths, block_table,
      key_positions, mask, sinks, slopes, cache, rope, shape);
  }
  XPU_LLM_KERNEL_BODY
};

// A work-item for each sequence. It describes a dense batch to kernels whose arguments are frozen.
template <class Body = void>
struct SetLengths {
  static constexpr int kItems = kSubGroup;
  int32_t *starts, *lengths;
  BatchShape batch;

  template <class F>
  void each(F f) const {
    f(starts, lengths, batch);
  }
  XPU_LLM_KERNEL_BODY
};

// A work-group for each token and query head.
template <class Body = void>
struct ReduceSplits {
  static constexpr int kItems = 64;
  const float* partials;
  float* output;
  int32_t dim;
  int32_t spans;

  template <class F>
  void each(F f) const {
    f(partials, output, dim, spans);
  }
  XPU_LLM_KERNEL_BODY
};

}  // namespace xpu_llm
