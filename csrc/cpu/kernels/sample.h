// Chooses a token: one pass over the logits, and then work on the few that could be drawn.
#pragma once

#include "cpu/kernels/activations.h"
#include "sampling.h"

namespace xpu_llm {
namespace {

// Token i belongs to group i % kSampleGroups, so that each group's best takes no horizontal work.
constexpr int kSampleGroups = 1024;
// Most runs of this many tokens have none that matters, which one vectorized test shows.
constexpr int kSampleRun = 64;

ScratchSize scratch_size(const SampleOp& op, const Step&) {
  return {0, 3 * sizeof(uint32_t) * round_up<size_t>(op.logits.width, kLanes)};
}

// Replaces each logit by its score's rank, and gives each group's best.
void rank_scores(const SampleOp& op, const Step& step, int64_t row, const SamplingSettings settings,
                 uint32_t* __restrict maxima) {
  for (int first = 0; first < op.logits.width; first += kSampleGroups) {
    float* __restrict x = row_of(step, op.logits, row) + first;
    const int count = smaller(kSampleGroups, op.logits.width - first);
    if (op.precision == Precision::bfloat16)
      for (int i = 0; i < count; ++i) x[i] = rounded_to<Bf16>(x[i]);
    if (op.precision == Precision::float16)
      for (int i = 0; i < count; ++i) x[i] = rounded_to<Half>(x[i]);
    if (op.mask.width) {
      const float* mask = row_of(step, op.mask, row) + first;
      for (int i = 0; i < count; ++i) x[i] += mask[i];
    }
    for (int begin = 0; op.counts.width && begin < count; begin += kSampleRun) {
      const float* counts = row_of(step, op.counts, row) + first;
      const int end = smaller(begin + kSampleRun, count);
      uint32_t any = 0;
      for (int i = begin; i < end; ++i) any |= bits_of(counts[i]);
      for (int i = begin; any && i < end; ++i)
        if (counts[i] != 0) x[i] = penalized(x[i], counts[i], settings);
    }
    for (int i = 0; i < count; ++i) {
      const uint32_t rank = rank_of_score(x[i]);
      reinterpret_cast<uint32_t*>(x)[i] = rank;
      maxima[i] = larger(maxima[i], rank);
    }
  }
}

// The k-th highest of the ranks, or `known` if that is higher.
uint32_t kth_rank(const uint32_t* ranks, int count, float k, uint32_t known) {
  return highest_rank(known, [&](uint32_t least) {
    int found = 0;
    for (int i = 0; i < count; ++i) found += ranks[i] >= least;
    return static_cast<float>(found) >= k;
  });
}

int draw(const uint32_t* all, int width, const uint32_t* maxima, uint32_t best,
         const SamplingSettings& settings, uint32_t* scratch) {
  const float top = score_of_rank(best);
  uint32_t least = rank_of_score(top - kFaintest * settings.temperature);
  if (settings.top_k >= 1) least = kth_rank(maxima, kSampleGroups, settings.top_k, least);

  uint32_t *tokens = scratch, *ranks = tokens + round_up(width, kLanes);
  uint32_t* weights = ranks + round_up(width, kLanes);
  int count = 0;
  for (int first = 0; first < width; first += kSampleRun) {
    const int end = smaller(first + kSampleRun, width);
    uint32_t most = 0;
    for (int i = first; i < end; ++i) most = larger(most, all[i]);
    for (int i = first; most >= least && i < end; ++i) {
      tokens[count] = i;
      ranks[count] = all[i];
      count += all[i] >= least;
    }
  }
  for (int first = 0; first < count; first += kLanes) {
    const int size = smaller(kLanes, count - first);
    float chances[kLanes] = {};
    for (int i = 0; i < size; ++i) chances[i] = score_of_rank(ranks[first + i]) - top;
    store(chances,
          exp_of_negative(load(chances) / splat(settings.temperature)) * splat(kFullWeight));
    for (int i = 0; i < size; ++i) weights[first + i] = static_cast<int32_t>(chances[i]);
  }
  const auto weight_from = [&](uint32_t rank) {
    uint64_t sum = 0;
    for (int i = 0; i < count; ++i) sum += weights[i] & (ranks[i] >= rank ? ~0u : 0u);
    return sum;
  };

  if (settings.top_k >= 1) least = kth_rank(ranks, count, settings.top_k, least);
  if (settings.top_p < 1) {
    const uint64_t nucleus = nucleus_of(weight_from(least), settings);
    least = highest_rank(least, [&](uint32_t rank) { return weight_from(rank) >= nucleus; });
  }
  if (settings.min_p > 0)
    least = larger(least, rank_of_score(top + settings.temperature * logf(settings.min_p)));
  least = smaller(least, best);

  const uint64_t drawn = draw_from(weight_from(least), settings);
  int chosen = 0;
  for (uint64_t sum = 0; chosen < count - 1; ++chosen)
    if ((sum += ranks[chosen] >= least ? weights[chosen] : 0) > drawn) break;
  return static_cast<int>(tokens[chosen]);
}

void run(const SampleOp& op, const Step& step, Worker& worker) {
  worker.share(step.tokens, [&](int64_t row) {
    auto& settings = *reinterpret_cast<SamplingSettings*>(row_of(step, op.settings, row));
    const auto* ranks = reinterpret_cast<const uint32_t*>(row_of(step, op.logits, row));
    uint32_t maxima[kSampleGroups] = {}, best = 0;
    rank_scores(op, step, row, settings, maxima);
    for (const uint32_t most : maxima) best = larger(best, most);

    int token = op.logits.width;
    if (settings.temperature > 0 && best > kRankOfNothing && best < kRankOfInfinity) {
      token = draw(ranks, op.logits.width, maxima, best, settings,
                   reinterpret_cast<uint32_t*>(worker.own));
    } else {
      for (int group = 0; group < kSampleGroups; ++group)
        for (int i = group; maxima[group] == best && i < token; i += kSampleGroups)
          if (ranks[i] == best) token = i;
    }
    record_choice(token, best, settings, op.counts.width ? row_of(step, op.counts, row) : nullptr,
                  *row_of(step, op.output, row), step.ids ? step.ids + row : nullptr);
  });
}

}  // namespace
}  // namespace xpu_llm
