#pragma once

#include "sycl/kernels/common.h"

namespace xpu_llm {

struct RopeTableBody {
  static void run(const RopeTable<RopeTableBody>& args, Item item) {
    const RopeTableShape& shape = args.shape;
    const int token = item.group;
    const float position = static_cast<float>(
        args.positions
            ? static_cast<int>(args.positions[token])
            : sequence_of_token(shape.batch, args.starts, args.lengths, token).place_of(token));
    float* out = args.output + row_offset(token, 2 * shape.half);
    for (int i = item.index; i < shape.half; i += args.kItems) {
      const float angle = position * element(args.frequencies, shape.dtype, i);
      out[i] = sycl::cos(angle) * shape.scale;
      out[shape.half + i] = sycl::sin(angle) * shape.scale;
    }
  }
};

struct RopeAppendBody {
  static void run(const RopeAppend<RopeAppendBody>& args, Item item) {
    const CacheShape& cache = args.cache;
    const int dim = cache.heads.dim, half = args.half;
    const int all_heads = cache.heads.queries + 2 * cache.heads.keys;
    const int token = item.group / all_heads;
    const int kv_index = item.group % all_heads - cache.heads.queries;
    float* x = args.qkv + row_offset(item.group, dim);
    const float* angles = half ? args.angles + row_offset(token, 2 * half) : nullptr;

    if (kv_index < 0) {
      for (int i = item.lane; i < half; i += kSubGroup) {
        const float a = x[i], b = x[half + i];
        x[i] = a * angles[i] - b * angles[half + i];
        x[half + i] = a * angles[half + i] + b * angles[i];
      }
      return;
    }

    const bool is_key = kv_index < cache.heads.keys;
    const auto value_at = [&](int i) {
      if (!is_key || i >= 2 * half) return x[i];
      return i < half ? x[i] * angles[i] - x[half + i] * angles[half + i]
                      : x[i - half] * angles[i] + x[i] * angles[i - half];
    };
    const int head = is_key ? kv_index : kv_index - cache.heads.keys;
    const Sequence sequence = sequence_of_token(cache.batch, args.starts, args.lengths, token);
    const Slot at = slot_of(args.block_table, cache.table_width, cache.page_size, sequence.index,
                            sequence.place_of(token) - cache.first);
    uint8_t* data = is_key ? args.keys : args.values;
    const uint32_t offset = is_key ? cache.keys.offset(at, head) : cache.values.offset(at, head);

    if (!is_code(cache.dtype)) {
      with_floats(data, cache.dtype, [&](auto* floats) {
        for (int i = item.lane; i < dim; i += kSubGroup) narrow(floats[offset + i], value_at(i));
      });
      return;
    }
    const auto stored_at = [&](int i) {
      if (!is_key || !args.key_spreads) return value_at(i);
      return (value_at(i) - args.key_centers[head * dim + i]) / args.key_spreads[head * dim + i];
    };
    uint32_t largest = 0;
    for (int i = item.lane; i < dim; i += kSubGroup)
      largest = larger(largest, magnitude_bits(stored_at(i)));
    largest = sycl::reduce_over_group(item.sub, largest, sycl::maximum<>());
    const auto write = [&](auto* codes) {
      const float scale = code_scale<std::remove_pointer_t<decltype(codes)>>(largest);
      if (item.lane == 0 && is_key) args.key_scales[cache.key_scales.offset(at, head)] = scale;
      if (item.lane == 0 && !is_key) args.value_scales[cache.value_scales.offset(at, head)] = scale;
      for (int i = item.lane; i < dim; i += kSubGroup)
        assign(codes[offset + i], stored_at(i) / scale);
    };
    if (cache.dtype == DType::e4m3) return write(reinterpret_cast<E4m3*>(data));
    if (cache.dtype == DType::e5m2) return write(reinterpret_cast<E5m2*>(data));
    write(reinterpret_cast<int8_t*>(data));
  }
};

}  // namespace xpu_llm
