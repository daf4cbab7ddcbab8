#pragma once

#include "cpu/kernels/activations.h"

namespace xpu_llm {
namespace {

// Small enough that one token's row is work for several threads.
constexpr int kColumnRun = 512;

void run(const GateOp& op, const Step& step, Worker& worker) {
  const int width = op.output.width / op.groups, runs = ceil_div(width, kColumnRun);
  const Floats limit = splat(limit_of(op)), infinity = splat(INFINITY);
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

void run(const GatherOp& op, const Step& step, Worker& worker) {
  const int runs = op.output.width / op.run, together = ceil_div(kColumnRun, op.run);
  const int pieces = ceil_div(runs, together);
  worker.share(int64_t{step.tokens} * pieces, [&](int64_t item) {
    const int first = static_cast<int>(item % pieces) * together;
    for (int r = first; r < smaller(runs, first + together); ++r) {
      const float* x = row_of(step, op.input, item / pieces) + op.starts[r];
      float* out = row_of(step, op.output, item / pieces) + r * op.run;
      for (int i = 0; i < op.run; i += kLanes) {
        Floats y =
            activate(op.activation, op.broadcasts ? splat(*x) : load_up_to(x + i, op.run - i));
        if (op.combine != Combine::store) {
          const Floats before = load_up_to(out + i, op.run - i);
          y = op.combine == Combine::add ? before + y : before * y;
        }
        store_up_to(out + i, y, op.run - i);
      }
    }
  });
}

void run(const ScaleOp& op, const Step& step, Worker& worker) {
  const int width = op.output.width, pieces = ceil_div(width, kColumnRun);
  worker.share(int64_t{step.tokens} * pieces, [&](int64_t item) {
    float* row = row_of(step, op.output, item / pieces);
    const int first = static_cast<int>(item % pieces) * kColumnRun;
    const int end = smaller(width, first + kColumnRun);
    const bool is_by_column = op.run == 1 && op.factors.data;
    for (int i = first, count; i < end; i += count) {
      count = smaller(kLanes, is_by_column ? end - i : smaller(end - i, op.run - i % op.run));
      const Floats factors = is_by_column
                                 ? load_up_to(op.factors, i, count)
                                 : splat(op.factors.data ? element(op.factors, i / op.run) : 1);
      store_up_to(row + i, load_up_to(row + i, count) * (factors * splat(op.scale)), count);
    }
  });
}

}  // namespace
}  // namespace xpu_llm
