// The arguments of the kernels for the XMX units, under the rules of arguments.h.
#pragma once

#include "sycl/arguments.h"

#ifdef SYCL_LANGUAGE_VERSION
#include <sycl/ext/intel/experimental/grf_size_properties.hpp>
// The accumulators alone fill the usual 128 registers.
#define XPU_LLM_XMX_KERNEL_BODY                                                               \
  auto get(sycl::ext::oneapi::experimental::properties_tag) const {                           \
    namespace syclex = sycl::ext::oneapi::experimental;                                       \
    return syclex::properties{syclex::sub_group_size<Lanes>, syclex::work_group_size<kItems>, \
                              sycl::ext::intel::experimental::grf_size<256>};                 \
  }                                                                                           \
  void operator()(sycl::nd_item<1> item) const { Body::run(*this, item); }
#else
#define XPU_LLM_XMX_KERNEL_BODY
#endif

namespace xpu_llm {

// One DPAS multiplies this many rows, of this many values, by a column in each lane.
constexpr int kDpasRows = 8;
constexpr int kDpasDepth = 16;

// A sub-group of the GEMM has this many tokens, and this many of the weight's rows in each lane.
// With 32 tokens, it spills.
constexpr int kGemmTokens = 24;
constexpr int kGemmColumns = 4;
constexpr int kMostSortedExperts = 1024;

// One block of 8 tokens' inputs, as the GEMM reads it.
struct alignas(64) StagedBlock {
  // Pairs of 16-bit floats. For tiles, each four columns are in the order 0 2 1 3.
  uint32_t pairs[kBlock / kDpasDepth][kDpasRows][kDpasDepth / 2];
  // Of each token's values: in the first half, in the second, and in both.
  float sums[3][kDpasRows];
};

// Up to kGemmTokens staged rows that chose one expert.
struct ExpertTile {
  int32_t expert;
  int32_t first_row;
  int32_t rows;
};

struct SortShape {
  int32_t choices;
  int32_t chosen;
  int32_t experts;
  int32_t tiles;
};

// One work-group gives each choice a staged row, beside the others of its expert.
template <class Body = void>
struct SortChoices {
  static constexpr int kItems = 256;
  const float* routes;
  int32_t *row_of_choice, *choice_of_row;
  ExpertTile* tiles;
  SortShape shape;

  template <class F>
  void each(F f) const {
    f(routes, row_of_choice, choice_of_row, tiles, shape);
  }
  XPU_LLM_KERNEL_BODY
};

struct StageShape {
  NormShape norm;
  ExpertShape experts;
  int32_t tokens;
  int32_t width;
  int32_t plane_rows;
  Format format0, format1, format2;  // of each plane's weights
  int32_t aligned;
};

// Writes a linear's input in 16 bits, as [plane, row / 8, block], and what each row was divided by.
// Segments with other column scales, permutations or kinds of weights have other planes. A
// work-group for each plane and token.
template <class Body = void>
struct StageInput {
  static constexpr int kItems = 256;
  const float* input;
  StagedBlock* staged;
  float* row_scales;
  const uint8_t *norm_weight, *norm_bias;
  const float *column_scale0, *column_scale1, *column_scale2;
  const int32_t *permutation0, *permutation1, *permutation2;
  const float* routes;
  const int32_t* row_of_choice;
  StageShape shape;

  template <class F>
  void each(F f) const {
    f(input, staged, row_scales, norm_weight, norm_bias, column_scale0, column_scale1,
      column_scale2, permutation0, permutation1, permutation2, routes, row_of_choice, shape);
  }
  XPU_LLM_KERNEL_BODY
};

struct GemmSegmentShape {
  int32_t rows;
  int32_t first_column;  // of the output
  int32_t first_group;
  int32_t plane;
  DType bias_dtype;
};

// From its lowest bit up, a sub-group's index chooses its share of the blocks (split-K), the gate
// or the up segment, its tokens, and its rows.
struct GemmShape {
  GemmSegmentShape first, second, third;
  int32_t split_bits;
  int32_t gated;
  int32_t token_bits;
  int32_t token_tiles;  // work-groups for each group of rows
  int32_t tokens;
  int32_t width;
  int32_t output_width;
  int32_t plane_rows;
  uint32_t expert_stride;
  Activation activation;
  Combine combine;
  float scale;
};

// The linear op on a staged input, for segments of one format. With `tiles`, for experts.
template <class Body = void, int Lanes = kSubGroup>
struct Gemm {
  static constexpr int kItems = 128;
  const StagedBlock* staged;
  const float* row_scales;
  float* output;
  const uint8_t *weight0, *weight1, *weight2;
  const uint8_t *bias0, *bias1, *bias2;
  const ExpertTile* tiles;
  const int32_t* choice_of_row;
  GemmShape shape;

  template <class F>
  void each(F f) const {
    f(staged, row_scales, output, weight0, weight1, weight2, bias0, bias1, bias2, tiles,
      choice_of_row, shape);
  }
  XPU_LLM_XMX_KERNEL_BODY
};

constexpr int kFlashSubGroups = 8;
constexpr int kFlashKeys = kFlashSubGroups * kDpasDepth;
constexpr int kMostRotatedHeads = 8;

// The rows in each lane, for the kernel whose heads are up to `widest` channels.
constexpr int flash_columns(int widest) { return 512 / widest; }

struct FlashShape {
  int64_t mask_stride;
  int32_t query_width;
  int32_t window;
  int32_t causal;
  int32_t spans;
  int32_t row_tiles;  // for each sequence and KV head
  DType sinks_dtype;
  float scale;
  float softcap;
  int32_t appends;
};

// A row is a token and one of a KV head's query heads. A work-group for each sequence, KV head,
// tile of rows and span of the keys. Several spans leave in `output` what ReduceSplits takes.
// If it `appends`, it first does RopeAppend's work, as RopeAttention does.
template <class Body = void, int Lanes = kSubGroup>
struct FlashAttention {
  static constexpr int kItems = kFlashSubGroups * Lanes;
  float *queries, *output;
  uint8_t *keys, *values;
  float *key_scales, *value_scales;
  const float *key_spreads, *key_centers;
  const int32_t *starts, *lengths, *block_table;
  const uint8_t *mask, *sinks;
  CacheShape cache;
  FlashShape shape;
  const float *angles, *query_scales;
  const uint8_t *query_weight, *query_bias, *key_weight, *key_bias;
  RopeShape rope;

  template <class F>
  void each(F f) const {
    f(queries, output, keys, values, key_scales, value_scales, key_spreads, key_centers, starts,
      lengths, block_table, mask, sinks, cache, shape, angles, query_scales, query_weight,
      query_bias, key_weight, key_bias, rope);
  }
  XPU_LLM_XMX_KERNEL_BODY
};

}  // namespace xpu_llm
