#pragma once

#include "sycl/kernels/norm.h"

namespace xpu_llm {

struct RopeTableBody {
  static void run(const RopeTable<RopeTableBody>& args, Item item) {
    const RopeTableShape& shape = args.shape;
    const int token = item.group;
    const int place =
        sequence_of_token(shape.batch, args.starts, args.lengths, token).place_of(token);
    float* out = args.output + row_offset(token, 2 * shape.half);
    for (int i = item.index; i < shape.half; i += args.kItems) {
      const int at = token * shape.position_axes + (args.axes ? args.axes[i] : 0);
      const float position = args.positions ? static_cast<int>(args.positions[at]) : place;
      const float angle = position * element(args.frequencies, shape.dtype, i);
      out[i] = sycl::cos(angle) * shape.scale;
      out[shape.half + i] = sycl::sin(angle) * shape.scale;
    }
  }
};

template <int Lanes>
XPU_LLM_INLINE RowStatistics measure_head(const Item& item, const NormShape& norm, const float* x,
                                          int dim) {
  const auto average = [&](auto term) {
    float sum = 0;
    for (int i = item.lane; i < dim; i += Lanes) sum += term(x[i]);
    return item.sum_lanes(sum) / static_cast<float>(dim);
  };
  if (norm.kind == NormKind::none) return {0, 1};
  const float mean = norm.kind == NormKind::layer ? average([](float a) { return a; }) : 0.0f;
  return {mean, sycl::rsqrt(average([&](float a) { return (a - mean) * (a - mean); }) + norm.eps)};
}

// With one sub-group, writes a head's key or value to the cache that `args` point to.
template <int Lanes, class Arguments, class StoredAt>
XPU_LLM_INLINE void append(const Item& item, const CacheShape& cache, bool is_key,
                           const Arguments& args, Slot at, int head, int dim, StoredAt stored_at) {
  uint8_t* data = is_key ? args.keys : args.values;
  const uint32_t offset = is_key ? cache.keys.offset(at, head) : cache.values.offset(at, head);
  if (!is_code(cache.dtype)) {
    with_floats(data, cache.dtype, [&](auto* floats) {
      for (int i = item.lane; i < dim; i += Lanes) narrow(floats[offset + i], stored_at(i));
    });
    return;
  }
  uint32_t largest = 0;
  for (int i = item.lane; i < dim; i += Lanes)
    largest = larger(largest, magnitude_bits(stored_at(i)));
  largest = sycl::reduce_over_group(item.sub, largest, sycl::maximum<>());
  const auto write = [&](auto* codes) {
    const float scale = code_scale<std::remove_pointer_t<decltype(codes)>>(largest);
    if (item.lane == 0 && is_key) args.key_scales[cache.key_scales.offset(at, head)] = scale;
    if (item.lane == 0 && !is_key) args.value_scales[cache.value_scales.offset(at, head)] = scale;
    for (int i = item.lane; i < dim; i += Lanes) assign(codes[offset + i], stored_at(i) / scale);
  };
  if (cache.dtype == DType::e4m3) return write(reinterpret_cast<E4m3*>(data));
  if (cache.dtype == DType::e5m2) return write(reinterpret_cast<E5m2*>(data));
  write(reinterpret_cast<int8_t*>(data));
}

struct RopeAppendBody {
  static void run(const RopeAppend<RopeAppendBody>& args, Item item) {
    const int all_heads = args.cache.heads.queries + 2 * args.cache.heads.keys;
    one_head(args, item, item.group / all_heads, item.group % all_heads,
             [](float* query) { return query; });
  }

  // With one sub-group. `index` counts the heads of q, k and v. A query goes to `target(query)`.
  template <int Lanes = kSubGroup, class Target>
  static XPU_LLM_INLINE void one_head(const RopeAppend<RopeAppendBody>& args, const Item& item,
                                      int token, int index, Target target) {
    const CacheShape& cache = args.cache;
    const Heads heads = cache.heads;
    const int dim = heads.dim, all_heads = heads.queries + 2 * heads.keys;
    const int kv_index = index - heads.queries;
    const bool is_query = kv_index < 0, is_key = !is_query && kv_index < heads.keys;
    const int head = is_query ? kv_index + heads.queries
                     : is_key ? kv_index
                              : kv_index - heads.keys;
    const int in_row = is_query ? query_head_at(heads, head)
                       : is_key ? key_head_at(heads, head)
                                : value_head_at(heads, head);
    float* x = args.qkv + row_offset(token * all_heads + in_row, dim);

    const NormShape norm = is_query ? args.shape.query_norm
                           : is_key ? args.shape.key_norm
                                    : NormShape{};
    const uint8_t* weight = is_query ? args.query_weight : is_key ? args.key_weight : nullptr;
    const uint8_t* bias = is_query ? args.query_bias : is_key ? args.key_bias : nullptr;
    const RowStatistics statistics = measure_head<Lanes>(item, norm, x, dim);
    const auto normed = [&](int i) { return statistics.apply(x[i], norm, weight, bias, i); };

    const int half = is_query || is_key ? args.shape.half : 0;
    const int apart = args.shape.interleaved ? 1 : half;
    const auto first_of = [&](int pair) { return args.shape.interleaved ? 2 * pair : pair; };
    const auto turned = [&](int pair) {
      const float* angles = args.angles + row_offset(token, 2 * half);
      const float a = normed(first_of(pair)), b = normed(first_of(pair) + apart);
      return Pack<float, 2>{a * angles[pair] - b * angles[half + pair],
                            a * angles[half + pair] + b * angles[pair]};
    };

    if (is_query) {
      const float scale = args.query_scales ? args.query_scales[token] : 1.0f;
      float* out = target(x);
      for (int pair = item.lane; pair < half; pair += Lanes) {
        const auto both = turned(pair);
        out[first_of(pair)] = both.at[0] * scale;
        out[first_of(pair) + apart] = both.at[1] * scale;
      }
      for (int i = 2 * half + item.lane; i < dim; i += Lanes) out[i] = normed(i) * scale;
      return;
    }

    const auto value_at = [&](int i) {
      if (i >= 2 * half) return normed(i);
      const int pair = args.shape.interleaved ? i / 2 : i < half ? i : i - half;
      const auto both = turned(pair);
      return i == first_of(pair) ? both.at[0] : both.at[1];
    };
    const Sequence sequence = sequence_of_token(cache.batch, args.starts, args.lengths, token);
    const Slot at = slot_of(args.block_table, cache.table_width, cache.page_size, sequence.index,
                            sequence.place_of(token) - cache.first);
    const bool has_profile = is_key && args.key_spreads;
    append<Lanes>(item, cache, is_key, args, at, head, dim, [&](int i) {
      if (!has_profile) return value_at(i);
      return (value_at(i) - args.key_centers[head * dim + i]) / args.key_spreads[head * dim + i];
    });
  }
};

struct RotateBody {
  static void run(const Rotate<RotateBody>& args, Item item) {
    const RotateShape& shape = args.shape;
    const int token = item.group / shape.count, dim = shape.dim - shape.skipped, half = shape.half;
    float* x = args.output + row_offset(token, shape.row_width) +
               item.group % shape.count * shape.dim + shape.skipped;
    auto& normed = item.local<Pack<float, kMaxHeadDim>>().at;
    const RowStatistics statistics = measure_head<kSubGroup>(item, shape.norm, x, dim);
    for (int i = item.lane; i < dim; i += kSubGroup)
      normed[i] = statistics.apply(x[i], shape.norm, args.weight, args.bias, i);
    sycl::group_barrier(item.all);
    const bool stays_interleaved = shape.interleaved && !shape.separates;
    for (int pair = item.lane; pair < half; pair += kSubGroup) {
      const float* angles = args.angles + row_offset(token, 2 * half);
      const float a = normed[shape.interleaved ? 2 * pair : pair];
      const float b = normed[shape.interleaved ? 2 * pair + 1 : half + pair];
      x[stays_interleaved ? 2 * pair : pair] = a * angles[pair] - b * angles[half + pair];
      x[stays_interleaved ? 2 * pair + 1 : half + pair] =
          a * angles[half + pair] + b * angles[pair];
    }
    for (int i = 2 * half + item.lane; i < dim; i += kSubGroup) x[i] = normed[i];
  }
};

}  // namespace xpu_llm
