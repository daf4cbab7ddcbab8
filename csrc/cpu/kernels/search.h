// The scale search, with a row in each lane. src/xpu_llm/backends/search.py says what it computes.
#pragma once

#include "cpu/entry.h"
#include "cpu/kernels/float_products.h"

namespace xpu_llm {
namespace {

constexpr float kLeastVariance = 1e-3f;

XPU_LLM_INLINE Floats minimum(Floats a, Floats b) { return if_less(a, b, a, b); }

struct NearestInteger {
  Floats low, high;

  XPU_LLM_INLINE Floats operator()(Floats x) const {
    // Adding 1.5 * 2^23 leaves no fraction.
    const Floats magic = splat(12582912.0f);
    return minimum(maximum(x, low), high) + magic - magic;
  }
};

struct NearestEntry {
  const float* levels;
  int count;

  XPU_LLM_INLINE Floats operator()(Floats x) const {
    const Floats twice = x + x;
    Floats nearest = splat(levels[0]);
    for (int i = 1; i < count; ++i)
      nearest = if_less(twice, splat(levels[i - 1] + levels[i]), nearest, splat(levels[i]));
    return nearest;
  }
};

struct Fit {
  Floats scale, minimum;
};

template <bool HasMinimum, class Nearest>
XPU_LLM_NOINLINE Fit fit_group(const SearchJob& job, const float* x, const float* importance,
                               Nearest nearest) {
  const Floats zero = splat(0);
  Floats low = load(x), high = low;
  for (int i = 1; i < job.group; ++i) {
    low = minimum(low, load(x + i * kLanes));
    high = maximum(high, load(x + i * kLanes));
  }
  const Floats origin = HasMinimum ? low : zero;
  const Floats extent = HasMinimum ? high - low : if_less(zero - low, high, high, low);
  const Floats inverse =
      if_less(maximum(extent, zero - extent), splat(kTiny), zero, splat(1) / extent);

  Floats unit[kBlock], weighted[kBlock], middle = zero;
  for (int i = 0; i < job.group; ++i) {
    unit[i] = (load(x + i * kLanes) - origin) * inverse;
    if (HasMinimum) middle = mul_add(unit[i], splat(importance[i]), middle);
  }
  for (int i = 0; i < job.group; ++i) weighted[i] = (unit[i] - middle) * splat(importance[i]);

  Floats best = splat(1 / job.trials[0]), floor = zero, most = zero;
  for (int trial = 0; trial < job.trial_count; ++trial) {
    const Floats gain = splat(job.trials[2 * trial]), shift = splat(job.trials[2 * trial + 1]);
    Floats level = zero, overlap = zero, energy = zero;
    for (int i = 0; i < job.group; ++i) {
      const Floats rounded = nearest(mul_add(unit[i], gain, shift));
      const Floats share = rounded * splat(importance[i]);
      if (HasMinimum) level = level + share;
      overlap = mul_add(rounded, weighted[i], overlap);
      energy = mul_add(rounded, share, energy);
    }
    const Floats variance = energy - level * level;
    const Floats scale = if_less(splat(kLeastVariance), variance, overlap / variance, zero);
    const Floats explained = overlap * scale;
    best = if_less(most, explained, scale, best);
    floor = if_less(most, explained, middle - scale * level, floor);
    most = maximum(most, explained);
  }
  return {best * extent, mul_add(floor, extent, origin)};
}

template <class Nearest>
void fit_tile(const SearchJob& job, int64_t first_row, int group, Nearest nearest) {
  const int rows = static_cast<int>(smaller<int64_t>(kLanes, job.rows - first_row));
  const Matrix<const float> weights{job.weights, int64_t{job.groups} * job.group};
  alignas(64) float x[kBlock * kLanes], scales[kLanes], minimums[kLanes];
  transpose_rows(weights.at(first_row, int64_t{group} * job.group), rows, job.group, x);
  const float* importance = job.importance + int64_t{group} * job.group;
  const Fit fit = job.has_minimum ? fit_group<true>(job, x, importance, nearest)
                                  : fit_group<false>(job, x, importance, nearest);
  store(scales, fit.scale);
  store(minimums, fit.minimum);
  for (int r = 0; r < rows; ++r) {
    job.scales[(first_row + r) * job.groups + group] = scales[r];
    job.minimums[(first_row + r) * job.groups + group] = minimums[r];
  }
}

void search_groups(Worker& worker, const void* context) {
  const SearchJob& job = *static_cast<const SearchJob*>(context);
  const float low = job.levels[0], high = job.levels[job.level_count - 1];
  worker.share(ceil_div<int64_t>(job.rows, kLanes) * job.groups, [&](int64_t item) {
    const int64_t row = item / job.groups * kLanes;
    const int group = static_cast<int>(item % job.groups);
    if (high - low == static_cast<float>(job.level_count - 1))
      return fit_tile(job, row, group, NearestInteger{splat(low), splat(high)});
    fit_tile(job, row, group, NearestEntry{job.levels, job.level_count});
  });
}

}  // namespace
}  // namespace xpu_llm
