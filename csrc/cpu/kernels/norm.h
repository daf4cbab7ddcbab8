#pragma once

#include "cpu/kernels/common.h"

namespace xpu_llm {
namespace {

void normalize(const Norm& norm, const float* x, int width, float* out) {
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
    if (norm.weight.data) y = y * load_up_to(norm.weight, i, width - i);
    if (norm.bias.data) y = y + load_up_to(norm.bias, i, width - i);
    store_up_to(out + i, y, width - i);
  }
}

void run(const NormOp& op, const Step& step, Worker& worker) {
  worker.share(step.tokens, [&](int64_t token) {
    normalize(op.norm, row_of(step, op.input, token), op.input.width,
              row_of(step, op.output, token));
  });
}

}  // namespace
}  // namespace xpu_llm
