#pragma once

#include "cpu/kernels/common.h"

namespace xpu_llm {
namespace {

// Calls emit(i, results) for each vector of x. The norm's vectors are read from `first` on.
template <class Emit>
XPU_LLM_INLINE void normalize(const Norm& norm, int first, const float* x, int width, Emit emit) {
  Floats mean = splat(0);
  if (norm.kind == NormKind::layer) {
    for (int i = 0; i < width; i += kLanes) mean = mean + load_up_to(x + i, width - i);
    mean = splat(sum_lanes(mean) / static_cast<float>(width));
  }
  Floats squares = splat(0);
  for (int i = 0; i < width; i += kLanes) {
    Floats centered = load_up_to(x + i, width - i) - mean;
    if (width - i < kLanes)
      centered = if_less(lane_indices(), splat(static_cast<float>(width - i)), centered, splat(0));
    squares = mul_add(centered, centered, squares);
  }
  const Floats gain = splat(1 / sqrtf(sum_lanes(squares) / static_cast<float>(width) + norm.eps));
  for (int i = 0; i < width; i += kLanes) {
    Floats y = (load_up_to(x + i, width - i) - mean) * gain;
    if (norm.weight.data)
      y = y * (load_up_to(norm.weight, first + i, width - i) + splat(norm.weight_offset));
    if (norm.bias.data) y = y + load_up_to(norm.bias, first + i, width - i);
    emit(i, y);
  }
}

// `out` may be x.
void normalize(const Norm& norm, const float* x, int width, float* out) {
  normalize(norm, 0, x, width, [&](int i, Floats y) { store_up_to(out + i, y, width - i); });
}

void run(const NormalizeOp& op, const Step& step, Worker& worker) {
  worker.share(int64_t{step.tokens} * op.groups, [&](int64_t item) {
    const int width = op.group_width, first = static_cast<int>(item % op.groups) * width;
    const float* x = row_of(step, op.input, item / op.groups) + op.first_column + first;
    float* out = row_of(step, op.output, item / op.groups) + op.first_column + first;
    normalize(op.norm, op.groups_share_norm ? 0 : first, x, width, [&](int i, Floats y) {
      y = y * splat(op.scale);
      store_up_to(out + i, op.adds ? y + load_up_to(out + i, width - i) : y, width - i);
    });
  });
}

}  // namespace
}  // namespace xpu_llm
