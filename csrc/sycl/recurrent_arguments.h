// The arguments of the kernels with recurrent state, under the rules of arguments.h.
#pragma once

#include "sycl/arguments.h"

namespace xpu_llm {

struct CausalConvShape {
  int64_t mask_stride;
  BatchShape batch;
  int32_t input_width;
  int32_t channels;
  int32_t taps;
  int32_t input_count;
  DType weight_dtype;
  DType bias_dtype;
  DType state_dtype;
  Activation activation;
};

// A work-item for each sequence and channel.
template <class Body = void>
struct CausalConv {
  static constexpr int kItems = 64;
  const float* input;
  float* output;
  const uint8_t *weight, *bias;
  uint8_t* inputs;
  const int32_t *starts, *lengths, *slots;
  const uint8_t* mask;
  CausalConvShape shape;

  template <class F>
  void each(F f) const {
    f(input, output, weight, bias, inputs, starts, lengths, slots, mask, shape);
  }
  XPU_LLM_KERNEL_BODY
};

struct DeltaRuleShape {
  int64_t mask_stride;
  BatchShape batch;
  DeltaHeads heads;
  int32_t history_length;
  int32_t slot_count;
  DType a_log_dtype;
  DType dt_bias_dtype;
  int32_t decays_rows;
  float beta_scale;
  float lowest_decay;
};

// A work-group for each sequence, value head and 16 of its channels.
template <class Body = void>
struct DeltaRule {
  static constexpr int kItems = 128;
  const float *qkv, *gates;
  float* output;
  const uint8_t *a_log, *dt_bias;
  float *matrices, *history;
  const int32_t *starts, *lengths, *slots;
  const uint8_t* mask;
  DeltaRuleShape shape;

  template <class F>
  void each(F f) const {
    f(qkv, gates, output, a_log, dt_bias, matrices, history, starts, lengths, slots, mask, shape);
  }
  XPU_LLM_KERNEL_BODY
};

struct SelectiveScanShape {
  int64_t mask_stride;
  BatchShape batch;
  ScanHeads heads;
  int32_t steps_width;
  int32_t history_length;
  int32_t slot_count;
  DType a_log_dtype;
  DType dt_bias_dtype;
  DType skip_dtype;
};

constexpr int kMaxScanState = 256;

// A sub-group for each sequence, and each channel of each head.
template <class Body = void>
struct SelectiveScan {
  static constexpr int kItems = 128;
  const float *xbc, *steps;
  float* output;
  const uint8_t *a_log, *dt_bias, *skip;
  float *matrices, *history;
  const int32_t *starts, *lengths, *slots;
  const uint8_t* mask;
  SelectiveScanShape shape;

  template <class F>
  void each(F f) const {
    f(xbc, steps, output, a_log, dt_bias, skip, matrices, history, starts, lengths, slots, mask,
      shape);
  }
  XPU_LLM_KERNEL_BODY
};

}  // namespace xpu_llm
