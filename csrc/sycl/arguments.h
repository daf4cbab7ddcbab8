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
  DType dtype;
  float scale;
};

// A work-group for each token.
template <class Body = void>
struct RopeTable {
  static constexpr int kItems = 64;
  const uint8_t* frequencies;
  const int64_t* positions;
  const int32_t* starts;
  const int32_t* lengths;
  float* output;
  RopeTableShape shape;

  template <class F>
  void each(F f) const {
    f(frequencies, positions, starts, lengths, output, shape);
  }
  XPU_LLM_KERNEL_BODY
};

// A work-group for each token.
template <class Body = void>
struct Normalize {
  static constexpr int kItems = 256;
  const float* input;
  const uint8_t* weight;
  const uint8_t* bias;
  float* output;
  NormShape norm;
  int32_t width;

  template <class F>
  void each(F f) const {
    f(input, weight, bias, output, norm, width);
  }
  XPU_LLM_KERNEL_BODY
};

struct GemvSegmentShape {
  int32_t rows;
  int32_t first_column;  // of the output
  int32_t first_group;
  DType bias_dtype;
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
  GemvShape shape;

  template <class F>
  void each(F f) const {
    f(input, output, norm_weight, norm_bias, weight0, weight1, weight2, bias0, bias1, bias2,
      column_scale0, column_scale1, column_scale2, permutation0, permutation1, permutation2, shape);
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

// A sub-group for each token and each head of q, k and v.
template <class Body = void>
struct RopeAppend {
  static constexpr int kItems = kSubGroup;
  float* qkv;
  const float* angles;
  uint8_t *keys, *values;
  float *key_scales, *value_scales;
  const float *key_centers, *key_spreads;
  const int32_t *starts, *lengths, *block_table;
  CacheShape cache;
  int32_t half;

  template <class F>
  void each(F f) const {
    f(qkv, angles, keys, values, key_scales, value_scales, key_centers, key_spreads, starts,
      lengths, block_table, cache, half);
  }
  XPU_LLM_KERNEL_BODY
};

// The widest head that the kernels with 16-byte loads take, and that the general ones take.
constexpr int kMaxAlignedHeadDim = 256;
constexpr int kMaxHeadDim = 512;

struct AttentionShape {
  int64_t mask_sequence_stride;
  int64_t mask_query_stride;
  int32_t query_width;
  int32_t window;
  int32_t causal;
  int32_t spans;
  float scale;
};

// A work-group for each token, KV head, few of that head's query heads, and span of the keys. With
// several spans, `output` gets each one's sums, largest score and total weight, for JoinSpans.
template <class Body = void>
struct Attention {
  static constexpr int kItems = 128;
  const float* queries;
  float* output;
  const uint8_t *keys, *values;
  const float *key_scales, *value_scales, *key_spreads;
  const int32_t *starts, *lengths, *block_table;
  const uint8_t* mask;
  CacheShape cache;
  AttentionShape shape;

  template <class F>
  void each(F f) const {
    f(queries, output, keys, values, key_scales, value_scales, key_spreads, starts, lengths,
      block_table, mask, cache, shape);
  }
  XPU_LLM_KERNEL_BODY
};

// A work-group for each token and query head.
template <class Body = void>
struct JoinSpans {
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
