// The rotation of rotation.h, for a block of inputs that neighbouring lanes share.
#pragma once

#include "sycl/kernels/common.h"

namespace xpu_llm {

// Each lane has N columns. All lanes call this together.
template <int N>
XPU_LLM_INLINE void rotate_input(const Item& item, unsigned lane, float (&x)[N]) {
  const uint32_t flipped = kFlippedColumns >> lane % (kBlock / N) * N;
  XPU_LLM_UNROLL
  for (int i = 0; i < N; ++i)
    x[i] = from_bits(bits_of(x[i] * kRotationGain) ^ (flipped << (31 - i) & 0x80000000u));
  hadamard<N>(x);
  XPU_LLM_UNROLL
  for (int distance = 1; distance < kBlock / N; distance *= 2) {
    const float sign = lane & distance ? -1.0f : 1.0f;
    XPU_LLM_UNROLL
    for (float& each : x)
      each = sycl::fma(each, sign, sycl::permute_group_by_xor(item.sub, each, distance));
  }
}

}  // namespace xpu_llm
