// A mixture of experts: choosing them, multiplying by the chosen ones, and adding up the results.
#pragma once

#include "cpu/kernels/gate.h"
#include "cpu/kernels/linear.h"

namespace xpu_llm {
namespace {

ScratchSize scratch_size(const RouteOp& op, const Step&) {
  return {0, 2 * round_up(op.logits.width, kLanes) * sizeof(float)};
}

// The scores that a softmax gives still have to be divided by the result.
float score_experts(const RouteOp& op, const float* logits, float* scores) {
  const int experts = op.logits.width;
  float largest = logits[0], total = 0;
  for (int i = 1; i < experts; ++i) largest = larger(largest, logits[i]);
  for (int i = 0; i < experts; i += kLanes) {
    const Floats x = load_up_to(logits + i, experts - i);
    store(scores + i, op.routing.scoring == Scoring::sigmoid
                          ? sigmoid(x)
                          : exp_of_negative(negated(magnitude(x - splat(largest)))));
  }
  if (op.routing.scoring == Scoring::sigmoid) return 1;
  for (int i = 0; i < experts; ++i) total += scores[i];
  return total;
}

void close_groups(const RouteOp& op, float* ranks) {
  const int size = op.logits.width / op.routing.groups;
  float sums[kLanes];
  for (int g = 0; g < op.routing.groups; ++g)
    sums[g] =
        group_rank([&](int i) { return ranks[i]; }, g * size, size, op.routing.groups_rank_by_best);
  for (int g = 0; g < op.routing.groups; ++g) {
    int better = 0;
    for (int other = 0; other < op.routing.groups; ++other)
      better += sums[other] > sums[g] || (sums[other] == sums[g] && other < g);
    for (int i = 0; better >= op.routing.open_groups && i < size; ++i)
      ranks[g * size + i] = -INFINITY;
  }
}

void run(const RouteOp& op, const Step& step, Worker& worker) {
  const int experts = op.logits.width, chosen = op.output.width / 2;
  float* scores = reinterpret_cast<float*>(worker.own);
  float* ranks = scores + round_up(experts, kLanes);
  worker.share(step.tokens, [&](int64_t token) {
    const float* logits = row_of(step, op.logits, token);
    const float total = score_experts(op, logits, scores);
    for (int i = 0; i < experts; i += kLanes) {
      const int count = experts - i;
      store(scores + i, load(scores + i) / splat(total));
      const Floats rank =
          ranks_logits(op.routing) ? load_up_to(logits + i, count) : load(scores + i);
      store(ranks + i, op.routing.bias.data ? rank + load_up_to(op.routing.bias, i, count) : rank);
    }
    for (int i = 0; i < experts; ++i) ranks[i] = rank_of(ranks[i]);
    if (op.routing.open_groups < op.routing.groups) close_groups(op, ranks);

    float *out = row_of(step, op.output, token), sum = 0;
    for (int c = 0; c < chosen; ++c) {
      int best = 0;
      for (int i = 1; i < experts; ++i) best = ranks[i] > ranks[best] ? i : best;
      ranks[best] = -INFINITY;
      sum += out[c] = scores[best];
      out[chosen + c] = static_cast<float>(best);
    }
    for (int c = 0; c < chosen; ++c) {
      out[c] *= op.routing.normalizes ? op.routing.scale / (sum + kTiny) : op.routing.scale;
      if (op.routing.expert_scales.data)
        out[c] *= element(op.routing.expert_scales, static_cast<int>(out[chosen + c]));
    }
  });
}

// One expert as a linear op over its own inputs.
LinearOp linear_of(const ExpertLinearOp& op, int expert) {
  LinearOp linear{};
  Segment& segment = linear.segments[0] = op.experts.first;
  segment.data = static_cast<const std::byte*>(segment.data) + expert * op.experts.data_stride;
  if (segment.column_scale) segment.column_scale += expert * op.experts.column_scale_stride;
  if (segment.bias.data)
    segment.bias.data = static_cast<const std::byte*>(segment.bias.data) +
                        int64_t{expert} * segment.rows * size_of(segment.bias.dtype);
  linear.input.width = op.experts.columns;
  linear.segment_count = 1;
  return linear;
}

// The tokens' choices sorted by expert, so that one pass over an expert serves many tokens.
struct SortedChoices {
  // Up to kTokenBlock choices of one expert.
  struct Run {
    int expert, first, count;
  };

  static size_t bytes(int choices, int experts) {
    return (size_t{2} * choices + experts + 1) * sizeof(int) + choices * sizeof(Run);
  }

  SortedChoices(const ExpertLinearOp& op, const Step& step, std::byte* memory)
      : count(step.tokens * op.chosen),
        experts(reinterpret_cast<int*>(memory)),
        order(experts + count),
        runs(reinterpret_cast<Run*>(order + count + op.experts.count + 1)) {
    int* starts = order + count;
    std::memset(starts, 0, (op.experts.count + 1) * sizeof(int));
    const float* routes = op.routes.width ? step.buffers[op.routes.index] : nullptr;
    for (int c = 0; c < count; ++c) {
      experts[c] = expert_of(routes, op.chosen, c, op.experts.count);
      ++starts[experts[c] + 1];
    }
    for (int e = 0; e < op.experts.count; ++e) {
      starts[e + 1] += starts[e];
      for (int first = starts[e]; first < starts[e + 1]; first += kTokenBlock)
        runs[run_count++] = {e, first, smaller(kTokenBlock, starts[e + 1] - first)};
    }
    for (int c = 0; c < count; ++c) order[starts[experts[c]]++] = c;
  }

  const int count;
  int* const experts;
  int* const order;
  Run* const runs;
  int run_count = 0;
};

ScratchSize scratch_size(const ExpertLinearOp& op, const Step& step) {
  const int choices = step.tokens * op.chosen;
  const PreparedInputs inputs(linear_of(op, 0), choices);
  return {inputs.bytes, inputs.temporary_bytes() + SortedChoices::bytes(choices, op.experts.count)};
}

void run(const ExpertLinearOp& op, const Step& step, Worker& worker) {
  const int chosen = op.chosen, rows = op.experts.first.rows;
  Extensions extensions = worker.extensions;
  extensions.bf16 = extensions.bf16 && step.tokens >= kManyTokens;
  const PreparedInputs inputs(linear_of(op, 0), step.tokens * chosen, extensions);
  const SortedChoices sorted(op, step, worker.own + inputs.temporary_bytes());
  worker.share(sorted.count, [&](int64_t place) {
    const int choice = sorted.order[place];
    const int64_t row = op.input.width == op.experts.columns ? choice / chosen : choice;
    const LinearOp linear = linear_of(op, sorted.experts[choice]);
    look_ahead(linear);
    prepare_token(linear, inputs, step.buffers[op.input.index] + row * op.experts.columns, place,
                  reinterpret_cast<float*>(worker.own), worker.shared);
  });

  const int tiles = strip_tiles(linear_of(op, 0), step.tokens, extensions);
  const int strips = ceil_div(rows, tiles * kTileRows);
  worker.share(int64_t{sorted.run_count} * strips, [&](int64_t item) {
    const SortedChoices::Run run = sorted.runs[item / strips];
    const int row = static_cast<int>(item % strips) * tiles * kTileRows;
    StripSums sums;
    multiply_strip(linear_of(op, run.expert).segments[0], row, op.experts.columns,
                   worker.shared + inputs.offset_of(0, run.first), run.count, {sums, tiles},
                   extensions);
    for (int t = 0; t < run.count; ++t) {
      float* out = step.buffers[op.output.index] + int64_t{sorted.order[run.first + t]} * rows;
      for (int r = 0, at = row; r < tiles && at < rows; ++r, at += kTileRows)
        store_up_to(out + at, sums[t * tiles + r], rows - at);
    }
  });
}

void run(const MixOp& op, const Step& step, Worker& worker) {
  const int width = op.output.width, runs = ceil_div(width, kColumnRun);
  worker.share(int64_t{step.tokens} * runs, [&](int64_t item) {
    const float* x = row_of(step, op.input, item / runs);
    const float* weights = op.weights.width ? row_of(step, op.weights, item / runs) : nullptr;
    float* out = row_of(step, op.output, item / runs);
    const int first = static_cast<int>(item % runs) * kColumnRun;
    for (int i = first; i < smaller(width, first + kColumnRun); i += kLanes) {
      Floats sum = splat(0);
      for (int c = 0; c * width < op.input.width; ++c)
        sum =
            mul_add(load_up_to(x + c * width + i, width - i), splat(weights ? weights[c] : 1), sum);
      sum = sum * splat(op.scale);
      store_up_to(out + i, op.adds ? sum + load_up_to(out + i, width - i) : sum, width - i);
    }
  });
}

}  // namespace
}  // namespace xpu_llm
