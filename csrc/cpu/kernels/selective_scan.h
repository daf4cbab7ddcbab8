// Mamba-2's scan. 16 rows of a head's state stay in the first-level cache for all of a step's
// tokens.
#pragma once

#include "cpu/kernels/common.h"

namespace xpu_llm {
namespace {

// One token, on `Rows` rows. Each row's product with c still has to be summed over its lanes.
template <int Rows>
XPU_LLM_INLINE void scan_rows(float* state, int width, float decay, const float* inputs,
                              const float* b, const float* c, Floats* products) {
  Floats sums[Rows];
  XPU_LLM_UNROLL
  for (int r = 0; r < Rows; ++r) sums[r] = splat(0);
  const auto add = [&](int i, int count) {
    XPU_LLM_UNROLL
    for (int r = 0; r < Rows; ++r) {
      float* row = state + r * width + i;
      const Floats next = mul_add(splat(inputs[r]), load_up_to(b + i, count),
                                  load_up_to(row, count) * splat(decay));
      store_up_to(row, next, count);
      sums[r] = mul_add(next, load_up_to(c + i, count), sums[r]);
    }
  };
  int i = 0;
  for (; i + kLanes <= width; i += kLanes) add(i, kLanes);
  if (i < width) add(i, width - i);
  XPU_LLM_UNROLL
  for (int r = 0; r < Rows; ++r) products[r] = sums[r];
}

void run(const SelectiveScanOp& op, const Step& step, Worker& worker) {
  constexpr int kTogether = kAccumulators >= 8 ? 4 : 2;
  const Recurrent& layer = step.layers[op.layer].recurrent;
  const ScanHeads heads = op.heads;
  const int strips = ceil_div(heads.dim, kLanes), width = heads.state_dim;
  const int64_t slot_size = int64_t{heads.count} * heads.dim * width;
  worker.share(int64_t{step.sequences} * heads.count * strips, [&](int64_t item) {
    const Sequence sequence = sequence_at(shape_of(step), step.starts, step.lengths,
                                          static_cast<int>(item / strips / heads.count));
    const int head = static_cast<int>(item / strips % heads.count);
    const int first = static_cast<int>(item % strips) * kLanes;
    const int rows = smaller(kLanes, heads.dim - first), channel = head * heads.dim + first;
    const int64_t slot = step.slots ? step.slots[sequence.index] : sequence.index;
    const int64_t in_layer = slot * slot_size + int64_t{channel} * width;
    float* state = layer.matrices + in_layer;
    const int b_at = heads.count * heads.dim + head / (heads.count / heads.groups) * width;
    const float rate = expf(element(op.a_log, head)), dt_bias = element(op.dt_bias, head);
    const Floats skip = splat(element(op.skip, head));

    for (int t = 0; t < sequence.queries; ++t) {
      const int token = sequence.first_token + t;
      const int entry = layer.history_length - sequence.queries + t;
      if (entry >= 0)
        std::memcpy(layer.history + entry * slot_size * layer.slots + in_layer, state,
                    sizeof(float) * rows * width);
      const bool is_padding =
          is_hidden(last_mask_row(step), step.mask_sequence_stride, sequence, token);
      const float* xbc = row_of(step, op.xbc, token);
      const float* dt = row_of(step, op.steps, token) + op.steps.width - heads.count + head;
      float* out = row_of(step, op.output, token) + channel;
      if (t + 2 < sequence.queries) {
        prefetch_floats(xbc + channel, size_t{2} * op.xbc.width, rows);
        prefetch_floats(dt, size_t{2} * op.steps.width, 1);
        prefetch_floats(out, size_t{2} * op.output.width, rows);
      }
      const float time = softplus((is_padding ? 0 : *dt) + dt_bias), decay = expf(-rate * time);
      if (is_padding) {
        for (int i = 0; i < rows * width; ++i) state[i] *= decay;
        store_up_to(out, splat(0), rows);
        continue;
      }
      const Floats x = load_up_to(xbc + channel, rows);
      alignas(64) float inputs[kLanes];
      store(inputs, x * splat(time));
      const float *b = xbc + b_at, *c = b + heads.groups * width;
      Floats products[kLanes];
      int r = 0;
      for (; r + kTogether <= rows; r += kTogether)
        scan_rows<kTogether>(state + r * width, width, decay, inputs + r, b, c, products + r);
      for (; r < rows; ++r)
        scan_rows<1>(state + r * width, width, decay, inputs + r, b, c, products + r);
      for (; r < kLanes; ++r) products[r] = splat(0);
      store_up_to(out, mul_add(x, skip, sum_each(products)), rows);
    }
  });
}

}  // namespace
}  // namespace xpu_llm
