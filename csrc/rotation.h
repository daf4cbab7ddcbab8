// The Hadamard rotation of a block, as in src/xpu_llm/quant/rotated.py. An input is multiplied by
// rotation_factor and then transformed. Stored levels become weights in the other order.
#pragma once

#include "compiler.h"
#include "ops.h"

namespace xpu_llm {

constexpr uint32_t kFlippedColumns = 0x4EB1877D;
constexpr float kRotationGain = 0.5f / kBlock;

constexpr float rotation_factor(unsigned column) {
  return kFlippedColumns >> column & 1 ? -kRotationGain : kRotationGain;
}

template <int N>
static XPU_LLM_INLINE void hadamard(float* x) {
  XPU_LLM_UNROLL
  for (int distance = 1; distance < N; distance *= 2) {
    XPU_LLM_UNROLL
    for (int i = 0; i < N; ++i) {
      if (i & distance) continue;
      const float a = x[i], b = x[i + distance];
      x[i] = a + b;
      x[i + distance] = a - b;
    }
  }
}

// The weights in columns N * run to N * (run + 1) of a block, from its bytes of levels plus `zero`.
template <int N>
static XPU_LLM_INLINE void unrotate(const uint32_t (&quads)[kBlock / 4], int zero, float scale,
                                    unsigned run, float* out) {
  XPU_LLM_UNROLL
  for (int i = 0; i < kBlock; ++i) {
    // Bit n of this constant is the parity of n.
    const float sign = 0x96 >> (run & i / N) & 1 ? -1.0f : 1.0f;
    const float level =
        static_cast<float>(static_cast<int>(quads[i / 4] >> 8 * (i % 4) & 255) - zero);
    out[i % N] = i < N ? level : out[i % N] + sign * level;
  }
  hadamard<N>(out);
  XPU_LLM_UNROLL
  for (int i = 0; i < N; ++i) out[i] = out[i] * rotation_factor(run * N + i) * scale;
}

}  // namespace xpu_llm
