// What comes before the GEMM: the experts' choices are sorted, and the input is put in 16 bits.
#pragma once

#include "sycl/kernels/dpas.h"
#include "sycl/kernels/norm.h"
#include "sycl/kernels/rotate_input.h"

namespace xpu_llm {

// A counting sort. The order among an expert's rows varies, but no result depends on it.
struct SortChoicesBody {
  struct Local {
    int counters[kMostSortedExperts];
  };

  static XPU_LLM_INLINE int take(int& counter) {
    return sycl::atomic_ref<int, sycl::memory_order::relaxed, sycl::memory_scope::work_group,
                            sycl::access::address_space::local_space>(counter)
        .fetch_add(1);
  }

  static void run(const SortChoices<SortChoicesBody>& args, Item item) {
    constexpr int kItems = SortChoices<>::kItems;
    const SortShape& shape = args.shape;
    auto& counters = item.local<Local>().counters;
    const auto counter = [&](int choice) -> int& {
      return counters[expert_of(args.routes, shape.chosen, choice, shape.experts)];
    };
    for (int i = item.index; i < kMostSortedExperts; i += kItems) counters[i] = 0;
    item.barrier();
    for (int i = item.index; i < shape.choices; i += kItems) take(counter(i));
    item.barrier();

    if (item.sub_index == 0) {
      // Returns where this lane's share starts, and moves `end` past all lanes' shares.
      const auto claim = [&](int& end, int share) {
        const int start = end + sycl::exclusive_scan_over_group(item.sub, share, sycl::plus<>());
        end = sycl::group_broadcast(item.sub, start + share, kSubGroup - 1);
        return start;
      };
      int rows = 0, tiles = 0;
      for (int first = 0; first < shape.experts; first += kSubGroup) {
        const int expert = first + item.lane, count = counters[expert];
        const int row = claim(rows, round_up(count, kDpasRows));
        int tile = claim(tiles, ceil_div(count, kGemmTokens));
        for (int done = 0; done < count; done += kGemmTokens)
          args.tiles[tile++] = {expert, row + done, smaller(count - done, kGemmTokens)};
        counters[expert] = row;
      }
      for (int i = tiles + item.lane; i < shape.tiles; i += kSubGroup) args.tiles[i] = {};
    }
    item.barrier();
    for (int i = item.index; i < shape.choices; i += kItems) {
      const int row = take(counter(i));
      args.row_of_choice[i] = row;
      args.choice_of_row[row] = i;
    }
  }
};

// A power of two that brings a row's largest magnitude to between 2^14 and 2^15. Then no activation
// overflows float16, and one that is 2^28 times smaller still has all its digits.
struct RowScale {
  XPU_LLM_INLINE explicit RowScale(uint32_t largest_magnitude)
      : exponent(sycl::clamp(largest_magnitude >> 23, 15u, 254u) - 14) {}

  XPU_LLM_INLINE float value() const { return from_bits(exponent << 23); }
  XPU_LLM_INLINE float inverse() const { return from_bits((254 - exponent) << 23); }

  uint32_t exponent;
};

struct StageInputBody {
  static constexpr int kItems = StageInput<>::kItems;

  struct Local {
    float partial[kItems / kSubGroup];
    RowStatistics statistics[1];
    uint32_t largest[kItems / kSubGroup];
  };

  static void run(const StageInput<StageInputBody>& args, Item item) {
    static_assert(kItems / kSubGroup == kSubGroup);
    Local& local = item.local<Local>();
    const StageShape& shape = args.shape;
    const int plane = item.group / shape.tokens, token = item.group % shape.tokens;
    const auto pick = [&](auto a, auto b, auto c) { return plane == 0 ? a : plane == 1 ? b : c; };
    const float* column_scale = pick(args.column_scale0, args.column_scale1, args.column_scale2);
    const int32_t* permutation = pick(args.permutation0, args.permutation1, args.permutation2);
    int source = token, row = plane * shape.plane_rows + token;
    if (args.row_of_choice) {
      const ExpertShape experts = shape.experts;
      source = token / experts.choices_per_input;
      row = args.row_of_choice[token];
      column_scale += row_offset(expert_of(args.routes, experts.chosen, token, experts.count),
                                 experts.column_scale_stride);
    }
    const float* input = args.input + row_offset(source, shape.width);
    RowStatistics statistics{0, 1};
    if (shape.norm.kind != NormKind::none) {
      measure_rows(
          item, shape.norm, shape.width, shape.aligned, [&](int) { return input; }, local.partial,
          local.statistics);
      statistics = local.statistics[0];
    }
    const auto value = [&](int column) {
      if (column >= shape.width) return 0.0f;
      const int at = permutation ? permutation[column] : column;
      const float x = statistics.apply(input[at], shape.norm, args.norm_weight, args.norm_bias, at);
      return column_scale ? x * column_scale[column] : x;
    };

    uint32_t largest = 0;
    for (int i = item.index; i < shape.width; i += kItems)
      largest = sycl::max(largest, magnitude_bits(value(i)));
    largest = sycl::reduce_over_group(item.sub, largest, sycl::maximum<>());
    if (item.lane == 0) local.largest[item.sub_index] = largest;
    item.barrier();
    const RowScale scale(
        sycl::reduce_over_group(item.sub, local.largest[item.lane], sycl::maximum<>()));
    if (item.index == 0) args.row_scales[row] = scale.value();

    // Eight lanes take a block, each four of its columns.
    const Format format = pick(shape.format0, shape.format1, shape.format2);
    const int blocks = ceil_div(shape.width, kBlock), within = row % kDpasRows;
    StagedBlock* out = args.staged + row_offset(row / kDpasRows, blocks);
    for (int first = item.sub_index * 2; first < blocks; first += kItems / 8) {
      const int block = first + item.lane / 8, quad = item.lane % 8;
      float x[4];
      XPU_LLM_UNROLL
      for (int i = 0; i < 4; ++i) x[i] = value(block * kBlock + 4 * quad + i) * scale.inverse();
      // This never raises the largest magnitude.
      if (is_rotated(format)) rotate_input(item, item.lane, x);
      Simd<uint16_t, 4> bits;
      float sum = 0;
      XPU_LLM_UNROLL
      for (int i = 0; i < 4; ++i) {
        bits[i] = format == Format::bf16 ? rounded_to<Bf16>(x[i]) : rounded_to<Half>(x[i]);
        sum += half_to_float(bits[i]);
      }
      if (format > Format::bf16) bits = bits.xzyw;
      sum += sycl::permute_group_by_xor(item.sub, sum, 1);
      sum += sycl::permute_group_by_xor(item.sub, sum, 2);
      const float both = sum + sycl::permute_group_by_xor(item.sub, sum, 4);
      if (block >= blocks) continue;
      uint32_t* pairs = out[block].pairs[quad / 4][within] + quad % 4 * 2;
      *reinterpret_cast<Simd<uint32_t, 2>*>(pairs) = __builtin_bit_cast(Simd<uint32_t, 2>, bits);
      if (quad % 4 == 0) out[block].sums[quad / 4][within] = sum;
      if (quad == 0) out[block].sums[2][within] = both;
    }
  }
};

}  // namespace xpu_llm
