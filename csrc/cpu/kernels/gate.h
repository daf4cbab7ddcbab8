#pragma once

#include "cpu/kernels/activations.h"

namespace xpu_llm {
namespace {

// Small enough that one token's row is work for several threads.
constexpr int kColumnRun = 512;

void run(const GateOp& op, const Step& step, Worker& worker) {
  const int width = op.output.width / op.groups, runs = ceil_div(width, kColumnRun);
  const Floats limit = splat(op.limit), infinity = splat(INFINITY);
  const auto limited = [&](Floats x) {
    return if_less(limit, x, if_less(x, infinity, limit, x), x);
  };
  const bool has_ups = op.input.width != op.output.width;
  worker.share(int64_t{step.tokens} * op.groups * runs, [&](int64_t item) {
    const float* x = step.buffers[op.input.index] + item / runs * (1 + has_ups) * width;
    float* out = step.buffers[op.output.index] + item / runs * width;
    const int first = static_cast<int>(item % runs) * kColumnRun;
    const int count = smaller(kColumnRun, width - first);
    const float *gates = x + first, *ups = gates + width;
    float apart[2][kColumnRun];
    if (op.interleaved) {
      x += 2 * first;
      for (int i = 0; i < count; ++i) apart[0][i] = x[2 * i], apart[1][i] = x[2 * i + 1];
      gates = apart[0], ups = apart[1];
    }
    for (int i = 0; i < count; i += kLanes) {
      Floats y = activate(op.activation, limited(load_up_to(gates + i, count - i)));
      if (has_ups) {
        const Floats up = negated(limited(negated(limited(load_up_to(ups + i, count - i)))));
        y = y * (up + splat(op.up_offset));
      }
      store_up_to(out + first + i, y, count - i);
    }
  });
}

}  // namespace
}  // namespace xpu_llm
