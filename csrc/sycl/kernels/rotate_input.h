// The rotation of rotation.h, for a block of inputs that neighbouring lanes share.
#pragma once

#include "sycl/kernels/common.h"

namespace xpu_llm {

// Each lane has N columns. All lanes call this together.
template <int N>
XPU_LLM_INLINE void rotate_input(const Item& item, unsigned lane, float (&x)[N]) {
  uint32_t flipped = kFlippedColumns >> lane % (kBlock / N) * N;
  // One at a time, shifted in: all of the exchanges at once would spill the GEMV's registers.
  XPU_LLM_NO_UNROLL
  for (int turn = 0; turn < N; ++turn, flipped >>= 1) {
    float own = from_bits(bits_of(x[0] * kRotationGain) ^ flipped << 31);
    XPU_LLM_UNROLL
    for (int distance = 1; distance < kBlock / N; distance *= 2)
      own = (lane & distance ? -own : own) + sycl::permute_group_by_xor(item.sub, own, distance);
    XPU_LLM_UNROLL
    for (int i = 1; i < N; ++i) x[i - 1] = x[i];
    x[N - 1] = own;
  }
  hadamard<N>(x);
}

}  // namespace xpu_llm
