// A work-item has a stretch of the vocabulary, and skips its blocks that hold no token of interest.
#pragma once

#include "sampling.h"
#include "sycl/kernels/common.h"

namespace xpu_llm {

struct SampleBody {
  static constexpr int kItems = Sample<>::kItems, kBlocks = 8;

  struct Local {
    uint32_t maxima[kBlocks][kItems];
  };

  static void run(const Sample<SampleBody>& args, Item item) {
    auto& maxima = item.local<Local>().maxima;
    const uint64_t offset = row_offset(item.group, args.width);
    SamplingSettings& stored = reinterpret_cast<SamplingSettings*>(args.settings)[item.group];
    const SamplingSettings settings = stored;
    float* const row = args.logits + offset;
    float* const counts = args.counts ? args.counts + offset : nullptr;
    const int size = ceil_div(args.width, kItems * kBlocks);
    const auto each_in = [&](int block, auto body) {
      const int first = (item.index * kBlocks + block) * size;
      XPU_LLM_NO_UNROLL
      for (int i = first; i < smaller(first + size, args.width); ++i) body(i);
    };
    const auto each_from = [&](uint32_t least, auto body) {
      XPU_LLM_NO_UNROLL
      for (int block = 0; block < kBlocks; ++block) {
        if (maxima[block][item.index] < least) continue;
        each_in(block, [&](int i) {
          if (rank_of_score(row[i]) >= least) body(i);
        });
      }
    };
    const auto reduce = [&](auto own, auto merge) {
      return sycl::reduce_over_group(item.all, own, merge);
    };

    uint32_t best = 0;
    XPU_LLM_NO_UNROLL
    for (int block = 0; block < kBlocks; ++block) {
      uint32_t most = 0;
      each_in(block, [&](int i) {
        float score = args.precision == Precision::bfloat16  ? rounded_to<Bf16>(row[i])
                      : args.precision == Precision::float16 ? rounded_to<Half>(row[i])
                                                             : row[i];
        if (args.mask) score += args.mask[offset + i];
        row[i] = counts ? penalized(score, counts[i], settings) : score;
        most = larger(most, rank_of_score(row[i]));
      });
      maxima[block][item.index] = most;
      best = larger(best, most);
    }
    best = reduce(best, sycl::maximum<>());

    int token = args.width;
    if (settings.temperature > 0 && best > kRankOfNothing && best < kRankOfInfinity) {
      const float top = score_of_rank(best);
      const auto weight = [&](int i) {
        return static_cast<uint32_t>(sycl::exp((row[i] - top) / settings.temperature) *
                                     kFullWeight);
      };
      const auto own_weight = [&](uint32_t least) {
        uint64_t sum = 0;
        each_from(least, [&](int i) { sum += weight(i); });
        return sum;
      };
      const auto weight_from = [&](uint32_t least) {
        return reduce(own_weight(least), sycl::plus<>());
      };
      uint32_t least = rank_of_score(top - kFaintest * settings.temperature);
      // The k-th best of the blocks' maxima comes first, and leaves few blocks to look into.
      XPU_LLM_NO_UNROLL
      for (int looks_inside = 0; settings.top_k >= 1 && looks_inside < 2; ++looks_inside) {
        least = highest_rank(least, [&](uint32_t rank) {
          int count = 0;
          if (looks_inside) each_from(rank, [&](int) { ++count; });
          for (int block = 0; !looks_inside && block < kBlocks; ++block)
            count += maxima[block][item.index] >= rank;
          return static_cast<float>(reduce(count, sycl::plus<>())) >= settings.top_k;
        });
      }
      if (settings.top_p < 1) {
        const uint64_t nucleus = nucleus_of(weight_from(least), settings);
        least = highest_rank(least, [&](uint32_t rank) { return weight_from(rank) >= nucleus; });
      }
      if (settings.min_p > 0)
        least =
            larger(least, rank_of_score(top + settings.temperature * sycl::log(settings.min_p)));
      least = smaller(least, best);

      const uint64_t own = own_weight(least),
                     draw = draw_from(reduce(own, sycl::plus<>()), settings);
      uint64_t sum = sycl::exclusive_scan_over_group(item.all, own, sycl::plus<>());
      each_from(least, [&](int i) {
        sum += weight(i);
        if (sum > draw) token = smaller(token, i);
      });
    } else {
      each_from(best, [&](int i) { token = smaller(token, i); });
    }
    token = smaller(reduce(token, sycl::minimum<>()), args.width - 1);
    if (item.index == 0)
      record_choice(token, best, stored, counts, args.output[item.group],
                    args.ids ? args.ids + item.group : nullptr);
  }
};

}  // namespace xpu_llm
