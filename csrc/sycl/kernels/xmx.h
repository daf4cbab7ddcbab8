// Macros that instantiate the kernels for the XMX units, as all.cpp does the others.
#pragma once

#include "sycl/kernels/flash_attention.h"
#include "sycl/kernels/gemm.h"

#define XMX_KERNEL(lanes, name, ...)                                               \
  struct xmx##lanes##_##name;                                                      \
  void submit_xmx##lanes##_##name(sycl::handler& handler, sycl::nd_range<1> range, \
                                  __VA_ARGS__ functor) {                           \
    handler.parallel_for<xmx##lanes##_##name>(range, functor);                     \
  }

#define XMX_INPUT_KERNELS(lanes)                       \
  XMX_KERNEL(lanes, stage, StageInput<StageInputBody>) \
  XMX_KERNEL(lanes, sort, SortChoices<SortChoicesBody>)

#define XMX_GEMM(lanes, format, ...) \
  XMX_KERNEL(lanes, gemm_##format, Gemm<GemmBody<__VA_ARGS__, lanes>, lanes>)

#define XMX_ATTENTION(lanes, dtype, T, widest)    \
  XMX_KERNEL(lanes, attention_##dtype##_##widest, \
             FlashAttention<FlashAttentionBody<T, widest, lanes>, lanes>)
