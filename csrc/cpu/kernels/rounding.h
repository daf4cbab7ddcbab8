// Rounding with error feedback, a row in each lane. src/xpu_llm/backends/rounding.py defines it.
#pragma once

#include "cpu/kernels/search.h"

namespace xpu_llm {
namespace {

constexpr float kUnreachable = 1e30f;

struct BlockFeedback {
  bool exists;
  float weights[kBlock];
  float shifts[kBlock][kBlock];

  explicit BlockFeedback(const float* factor) : exists(factor != nullptr) {
    for (int j = 0; j < kBlock; ++j) {
      const float pivot = factor ? factor[j * kBlock + j] : 1, inverse = 1 / pivot;
      weights[j] = pivot * pivot;
      for (int i = 0; factor && i < j; ++i) shifts[i][j] = factor[i * kBlock + j] * inverse;
    }
  }
};

// Each of these fills `codes`, and returns the loss.
XPU_LLM_NOINLINE Floats round_plainly(const RoundingJob& job, const BlockFeedback& feedback,
                                      const Floats* x, Floats* codes) {
  const NearestInteger nearest{splat(job.levels[0]), splat(job.levels[job.level_count - 1])};
  Floats targets[kBlock], loss = splat(0);
  for (int n = 0; n < kBlock; ++n) targets[n] = x[n];
  for (int n = 0; n < kBlock; ++n) {
    const Floats level = nearest(targets[n]), miss = targets[n] - level, error = x[n] - level;
    loss = mul_add(miss * miss, splat(feedback.weights[n]), loss);
    codes[n] = level - nearest.low;
    for (int j = n + 1; feedback.exists && j < kBlock; ++j)
      targets[j] = mul_add(error, splat(feedback.shifts[n][j]), targets[j]);
  }
  return loss;
}

XPU_LLM_NOINLINE Floats round_along_trellis(const RoundingJob& job, const BlockFeedback& feedback,
                                            const Floats* x, Floats* codes) {
  constexpr int kStates = 4;
  struct Branch {
    Floats loss, level, code;
  };
  const Floats zero = splat(0);
  Floats targets[2][kStates][kBlock], loss[kStates] = {zero, zero};
  // Below zero where the path into a state came from the second of its origins.
  Floats margins[kBlock][kStates], chosen[kBlock][kStates];
  loss[2] = loss[3] = splat(kUnreachable);
  for (int s = 0; s < kStates; ++s)
    for (int n = 0; feedback.exists && n < kBlock; ++n) targets[0][s][n] = x[n];

  for (int n = 0; n < kBlock; ++n) {
    const auto& before = targets[n % 2];
    const auto branch = [&](int origin, int state) {
      const int subset = 2 * ((origin >> 1) ^ (state & 1)) + (origin & 1);
      const Floats target = feedback.exists ? before[origin][n] : x[n];
      Floats level = splat(job.levels[subset]), code = splat(static_cast<float>(subset));
      for (int i = subset + 4; i < job.level_count; i += 4) {
        const Floats middle = splat((job.levels[i - 4] + job.levels[i]) / 2);
        level = if_less(middle, target, splat(job.levels[i]), level);
        code = if_less(middle, target, splat(static_cast<float>(i)), code);
      }
      const Floats miss = target - level;
      return Branch{mul_add(miss * miss, splat(feedback.weights[n]), loss[origin]), level, code};
    };
    Floats next[kStates];
    for (int s = 0; s < kStates; ++s) {
      const int first = s >> 1, second = first | 2;
      const Branch a = branch(first, s), b = branch(second, s);
      const Floats margin = margins[n][s] = b.loss - a.loss;
      next[s] = if_less(margin, zero, b.loss, a.loss);
      chosen[n][s] = if_less(margin, zero, b.code, a.code);
      const Floats error = x[n] - if_less(margin, zero, b.level, a.level);
      for (int j = n + 1; feedback.exists && j < kBlock; ++j)
        targets[1 - n % 2][s][j] =
            mul_add(error, splat(feedback.shifts[n][j]),
                    if_less(margin, zero, before[second][j], before[first][j]));
    }
    for (int s = 0; s < kStates; ++s) loss[s] = next[s];
  }

  // A state's two bits, each set where it is below zero.
  Floats high = loss[2] - loss[0], low = zero;
  for (int n = kBlock - 1; n >= 0; --n) {
    const auto of_state = [&](const Floats* each) {
      return if_less(high, zero, if_less(low, zero, each[3], each[2]),
                     if_less(low, zero, each[1], each[0]));
    };
    const Floats earlier = of_state(margins[n]);
    codes[n] = of_state(chosen[n]);
    low = high;
    high = earlier;
  }
  return minimum(loss[0], loss[2]);
}

void round_tile(const RoundingJob& job, const BlockFeedback& feedback, int64_t row, int block) {
  const int rows = static_cast<int>(smaller<int64_t>(kLanes, job.rows - row));
  const Matrix<const float> weights{job.weights, int64_t{job.blocks} * kBlock};
  const auto place = [&](int lane) { return (row + lane) * job.blocks + block; };
  alignas(64) float x[kBlock * kLanes], lanes[kLanes] = {};
  transpose_rows(weights.at(row, int64_t{block} * kBlock), rows, kBlock, x);

  const Floats zero = splat(0), worst = splat(kUnreachable);
  Floats units[kBlock], codes[kBlock], best_codes[kBlock], best = zero, least = worst;
  for (int trial = 0; trial < job.trials; ++trial) {
    for (int r = 0; r < rows; ++r) lanes[r] = job.scales[place(r) * job.trials + trial];
    const Floats scale = load(lanes), size = maximum(scale, zero - scale);
    const Floats inverse = if_less(size, splat(kTiny), zero, splat(1) / scale);
    for (int n = 0; n < kBlock; ++n) units[n] = load(x + n * kLanes) * inverse;
    const Floats found = job.is_trellis ? round_along_trellis(job, feedback, units, codes)
                                        : round_plainly(job, feedback, units, codes);
    const Floats loss = if_less(size, splat(kTiny), worst, found * scale * scale);
    for (int n = 0; n < kBlock; ++n)
      best_codes[n] = trial ? if_less(loss, least, codes[n], best_codes[n]) : codes[n];
    best = if_less(loss, least, splat(static_cast<float>(trial)), best);
    least = minimum(loss, least);
  }
  store(lanes, best);
  for (int r = 0; r < rows; ++r) job.best[place(r)] = static_cast<uint8_t>(lanes[r]);
  // A NaN, which the caller goes on to refuse, must not reach the conversion.
  for (int n = 0; n < kBlock; ++n)
    store(x + n * kLanes, if_less(zero, best_codes[n], best_codes[n], zero));
  for (int r = 0; r < rows; ++r)
    for (int n = 0; n < kBlock; ++n)
      job.codes[place(r) * kBlock + n] = static_cast<uint8_t>(x[n * kLanes + r]);
}

void round_blocks(Worker& worker, const void* context) {
  constexpr int kRowsAtOnce = 4 * kLanes;
  const RoundingJob& job = *static_cast<const RoundingJob*>(context);
  worker.share(ceil_div<int64_t>(job.rows, kRowsAtOnce) * job.blocks, [&](int64_t item) {
    const int block = static_cast<int>(item % job.blocks);
    const int64_t first = item / job.blocks * kRowsAtOnce;
    const BlockFeedback feedback(job.factors ? job.factors + int64_t{block} * kBlock * kBlock
                                             : nullptr);
    for (int64_t row = first; row < smaller(first + kRowsAtOnce, job.rows); row += kLanes)
      round_tile(job, feedback, row, block);
  });
}

}  // namespace
}  // namespace xpu_llm
