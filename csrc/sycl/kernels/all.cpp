// Instantiates every kernel. Each becomes a SPIR-V file of its own, named as here, so that a
// driver compiles only what a model uses.
#include "sycl/kernels/attention.h"
#include "sycl/kernels/decode_rows.h"
#include "sycl/kernels/experts.h"
#include "sycl/kernels/gate.h"
#include "sycl/kernels/gemv.h"
#include "sycl/kernels/latent.h"
#include "sycl/kernels/norm.h"
#include "sycl/kernels/recurrent.h"
#include "sycl/kernels/rope.h"
#include "sycl/kernels/rope_attention.h"
#include "sycl/kernels/sample.h"
#include "sycl/kernels/set_lengths.h"

using namespace xpu_llm;

// The functions are never called: a submission is what makes the compiler emit a kernel.
#define KERNEL(name, ...)                                                                    \
  struct name;                                                                               \
  void submit_##name(sycl::handler& handler, sycl::nd_range<1> range, __VA_ARGS__ functor) { \
    handler.parallel_for<name>(range, functor);                                              \
  }

#define WEIGHT_KERNELS(format, ...)                                     \
  KERNEL(decode_rows_##format, DecodeRows<DecodeRowsBody<__VA_ARGS__>>) \
  KERNEL(gemv_##format##_1, Gemv<GemvBody<__VA_ARGS__, 1>>)             \
  KERNEL(gemv_##format##_4, Gemv<GemvBody<__VA_ARGS__, 4>>)             \
  KERNEL(gemv_##format##_8, Gemv<GemvBody<__VA_ARGS__, 8>>)
#define TILE_KERNELS(format, ...) WEIGHT_KERNELS(format, Tile<__VA_ARGS__>)

#define CACHE_KERNELS(dtype, T)                                              \
  KERNEL(attention_##dtype##_1, Attention<AttentionBody<T, 1, true>>)        \
  KERNEL(attention_##dtype##_4, Attention<AttentionBody<T, 4, true>>)        \
  KERNEL(attention_##dtype##_8, Attention<AttentionBody<T, 8, true>>)        \
  KERNEL(attention_##dtype##_any, Attention<AttentionBody<T, 1, false>>)     \
  KERNEL(rope_attention_##dtype##_1, RopeAttention<RopeAttentionBody<T, 1>>) \
  KERNEL(rope_attention_##dtype##_4, RopeAttention<RopeAttentionBody<T, 4>>) \
  KERNEL(rope_attention_##dtype##_8, RopeAttention<RopeAttentionBody<T, 8>>) \
  KERNEL(latent_attention_##dtype, LatentAttention<LatentAttentionBody<T>>)

WEIGHT_KERNELS(fp32, float)
WEIGHT_KERNELS(fp16, Half)
WEIGHT_KERNELS(bf16, Bf16)
XPU_LLM_TILE_FORMATS(TILE_KERNELS)

CACHE_KERNELS(fp32, float)
CACHE_KERNELS(fp16, Half)
CACHE_KERNELS(bf16, Bf16)
CACHE_KERNELS(e4m3, E4m3)
CACHE_KERNELS(e5m2, E5m2)
CACHE_KERNELS(int8, int8_t)

KERNEL(gate, Gate<GateBody>)
KERNEL(route, Route<RouteBody>)
KERNEL(mix, Mix<MixBody>)
KERNEL(reduce_splits, ReduceSplits<ReduceSplitsBody>)
KERNEL(normalize, Normalize<NormalizeBody>)
KERNEL(rope_table, RopeTable<RopeTableBody>)
KERNEL(rope_append, RopeAppend<RopeAppendBody>)
KERNEL(set_lengths, SetLengths<SetLengthsBody>)
KERNEL(gather, Gather<GatherBody>)
KERNEL(causal_conv, CausalConv<CausalConvBody>)
KERNEL(delta_rule, DeltaRule<DeltaRuleBody>)
KERNEL(selective_scan, SelectiveScan<SelectiveScanBody>)
KERNEL(scale_columns, Scale<ScaleBody>)
KERNEL(rotate_heads, Rotate<RotateBody>)
KERNEL(latent_append, LatentAppend<LatentAppendBody>)
KERNEL(sample, Sample<SampleBody>)
