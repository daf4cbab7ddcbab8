#pragma once

#include "sycl/kernels/common.h"

namespace xpu_llm {

// A row is normalized as (x - mean) * gain.
struct RowStatistics {
  float mean;
  float gain;

  XPU_LLM_INLINE float apply(float x, const NormShape& norm, const uint8_t* weight,
                             const uint8_t* bias, int index) const {
    float y = (x - mean) * gain;
    if (weight) y *= element(weight, norm.weight_dtype, index) + norm.weight_offset;
    return bias ? y + element(bias, norm.bias_dtype, index) : y;
  }
};

// Fills `out` for Tokens rows, with the whole work-group. `row_of(t)` is token t's row.
template <int Tokens, int SubGroups, class RowOf>
XPU_LLM_INLINE void measure_rows(const Item& item, const NormShape& norm, int width, bool aligned,
                                 RowOf row_of, float (&partial)[SubGroups],
                                 RowStatistics (&out)[Tokens]) {
  constexpr int kParts = SubGroups / Tokens;
  const int token = item.sub_index / kParts, part = item.sub_index % kParts;
  const float* row = row_of(token);
  const auto average = [&](auto term) {
    float sum = 0;
    for (int i = (part * kSubGroup + item.lane) * 4; i < width; i += kParts * kSubGroup * 4) {
      const auto x = aligned ? load_aligned<4>(row + i) : load_unaligned<4>(row + i, width - i);
      XPU_LLM_UNROLL
      for (int j = 0; j < 4; ++j) sum += i + j < width ? term(x.at[j]) : 0.0f;
    }
    sum = item.sum_lanes(sum);
    if (item.lane == 0) partial[item.sub_index] = sum;
    item.barrier();
    // All lanes load: with a branch here, the sanitizer's build goes wrong on AVX2 processors.
    const float share = partial[token * kParts + item.lane % kParts];
    return item.sum_lanes(item.lane < kParts ? share : 0.0f) / static_cast<float>(width);
  };
  float mean = 0;
  if (norm.kind == NormKind::layer) {
    mean = average([](float x) { return x; });
    item.barrier();
  }
  const float variance = average([&](float x) { return (x - mean) * (x - mean); });
  if (part == 0 && item.lane == 0) out[token] = {mean, sycl::rsqrt(variance + norm.eps)};
  item.barrier();
}

struct NormalizeBody {
  struct Local {
    float partial[Normalize<>::kItems / kSubGroup];
    RowStatistics statistics[1];
  };

  static void run(const Normalize<NormalizeBody>& args, Item item) {
    Local& local = item.local<Local>();
    const NormalizeShape& shape = args.shape;
    const int first = item.group % shape.groups * shape.width;
    const uint64_t offset = row_offset(item.group / shape.groups, shape.row_width) + first;
    const float* row = args.input + offset;
    measure_rows(
        item, shape.norm, shape.width, false, [&](int) { return row; }, local.partial,
        local.statistics);
    const RowStatistics statistics = local.statistics[0];
    for (int i = item.index; i < shape.width; i += args.kItems) {
      const float y = statistics.apply(row[i], shape.norm, args.weight, args.bias,
                                       (shape.groups_share_norm ? 0 : first) + i);
      float& out = args.output[offset + i];
      out = shape.adds ? sycl::fma(y, shape.scale, out) : y * shape.scale;
    }
  }
};

}  // namespace xpu_llm
