// Choosing experts, and adding up their results. The GEMV multiplies by them.
#pragma once

#include "sycl/kernels/gate.h"

namespace xpu_llm {

struct RouteBody {
  static void run(const Route<RouteBody>& args, Item item) {
    const RouteShape& shape = args.shape;
    const float* logits = args.logits + row_offset(item.group, shape.experts);
    const auto most = [&](auto value) {
      return sycl::reduce_over_group(item.sub, value, sycl::maximum<>());
    };
    float largest = -INFINITY, total = 0;
    for (int i = item.lane; i < shape.experts; i += kSubGroup) largest = larger(largest, logits[i]);
    largest = most(largest);
    for (int i = item.lane; i < shape.experts; i += kSubGroup)
      total += sycl::exp(logits[i] - largest);
    total = item.sum_lanes(total);
    const auto score = [&](int i) {
      return shape.scoring == Scoring::sigmoid ? sigmoid(logits[i])
                                               : sycl::exp(logits[i] - largest) / total;
    };

    const auto rank_at = [&](int i) {
      const float rank = shape.ranks_logits ? logits[i] : score(i);
      return rank_of(args.bias ? rank + element(args.bias, shape.bias_dtype, i) : rank);
    };

    // A bit for each group, which a lane ranks.
    const int size = shape.experts / shape.groups;
    uint32_t open = ~0u;
    if (shape.open_groups < shape.groups) {
      const float own = item.lane < shape.groups
                            ? group_rank(rank_at, item.lane * size, size, shape.groups_rank_by_best)
                            : 0.0f;
      int better = 0;
      for (int g = 0; g < shape.groups; ++g) {
        const float other = sycl::group_broadcast(item.sub, own, g);
        better += other > own || (other == own && g < item.lane);
      }
      open = sycl::reduce_over_group(item.sub, uint32_t{better < shape.open_groups} << item.lane,
                                     sycl::plus<>());
    }

    // Each pass takes the best of those that rank after the last one taken.
    float* out = args.output + row_offset(item.group, 2 * shape.chosen);
    float last_rank = INFINITY, sum = 0;
    int last = -1;
    for (int c = 0; c < shape.chosen; ++c) {
      float best_rank = -INFINITY;
      int best = shape.experts - 1;
      for (int i = item.lane; i < shape.experts; i += kSubGroup) {
        if (!(open >> (i / size) & 1)) continue;
        const float rank = rank_at(i);
        const bool is_left = rank < last_rank || (rank == last_rank && i > last);
        if (is_left && rank > best_rank) best_rank = rank, best = i;
      }
      last_rank = most(best_rank);
      last = -most(best_rank == last_rank ? -best : 1 - shape.experts);
      sum += score(last);
      if (item.lane != c % kSubGroup) continue;
      out[c] = score(last) *
               (args.expert_scales ? element(args.expert_scales, shape.scales_dtype, last) : 1.0f);
      out[shape.chosen + c] = static_cast<float>(last);
    }
    for (int c = item.lane; c < shape.chosen; c += kSubGroup)
      out[c] *= shape.normalizes ? shape.scale / (sum + kTiny) : shape.scale;
  }
};

struct MixBody {
  static void run(const Mix<MixBody>& args, Item item) {
    const MixShape& shape = args.shape;
    const int index = item.group * args.kItems + item.index, token = index / shape.width;
    if (index >= shape.outputs) return;
    const float* x =
        args.input + row_offset(token, shape.parts * shape.width) + index % shape.width;
    const float* weights = args.weights + row_offset(token, shape.weights_width);
    float sum = 0;
    for (int part = 0; part < shape.parts; ++part)
      sum = sycl::fma(x[part * shape.width], shape.weights_width ? weights[part] : 1.0f, sum);
    float& out = args.output[index];
    out = shape.adds ? sycl::fma(sum, shape.scale, out) : sum * shape.scale;
  }
};

}  // namespace xpu_llm
