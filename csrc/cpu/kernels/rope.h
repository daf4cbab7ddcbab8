#pragma once

#include "cpu/kernels/norm.h"

namespace xpu_llm {
namespace {

void run(const RopeTableOp& op, const Step& step, Worker& worker) {
  const int half = op.output.width / 2;
  worker.share(step.tokens, [&](int64_t item) {
    const int token = static_cast<int>(item);
    const int64_t place =
        sequence_of_token(shape_of(step), step.starts, step.lengths, token).place_of(token);
    const int64_t* positions = step.positions ? step.positions + item * step.position_axes : &place;
    const int32_t* axes = step.position_axes > 1 ? op.axes : nullptr;
    float* out = row_of(step, op.output, token);
    for (int i = 0; i < half; i += kLanes)
      store_up_to(out + i, load_up_to(op.frequencies, i, half - i), half - i);
    for (int i = 0; i < half; ++i) {
      const float angle = out[i] * static_cast<float>(positions[axes ? axes[i] : 0]);
      out[i] = cosf(angle) * op.scale;
      out[half + i] = sinf(angle) * op.scale;
    }
  });
}

void rotate(float* head, const float* angles, int half) {
  for (int i = 0; i < half; i += kLanes) {
    const int count = half - i;
    const Floats cos = load_up_to(angles + i, count), sin = load_up_to(angles + half + i, count);
    const Floats a = load_up_to(head + i, count), b = load_up_to(head + half + i, count);
    store_up_to(head + i, a * cos - b * sin, count);
    store_up_to(head + half + i, mul_add(a, sin, b * cos), count);
  }
}

void rotate_neighbours(float* __restrict head, const float* __restrict angles, int half) {
  for (int i = 0; i < half; ++i) {
    const float a = head[2 * i], b = head[2 * i + 1];
    head[2 * i] = a * angles[i] - b * angles[half + i];
    head[2 * i + 1] = a * angles[half + i] + b * angles[i];
  }
}

void run(const RotateOp& op, const Step& step, Worker& worker) {
  const int half = op.angles.width / 2;
  worker.share(int64_t{step.tokens} * op.count, [&](int64_t item) {
    float* x = row_of(step, op.output, item / op.count) + item % op.count * op.dim + op.skipped;
    if (op.norm.kind != NormKind::none) normalize(op.norm, x, op.dim - op.skipped, x);
    if (!half) return;
    if (op.interleaved && op.separates) {
      float pairs[kMaxHeadDim];
      std::memcpy(pairs, x, 2 * half * sizeof(float));
      for (int i = 0; i < half; ++i) x[i] = pairs[2 * i], x[half + i] = pairs[2 * i + 1];
    }
    (op.interleaved && !op.separates ? rotate_neighbours : rotate)(
        x, row_of(step, op.angles, item / op.count), half);
  });
}

void apply_profile(const KvLayer& kv, int head, int dim, float* key) {
  for (int i = 0, channel = head * dim; kv.key_spreads && i < dim; ++i, ++channel)
    key[i] = (key[i] - kv.key_centers[channel]) / kv.key_spreads[channel];
}

template <class T>
void append(const Pages& pages, Slot at, int head, const float* __restrict from, int dim) {
  T* __restrict to = static_cast<T*>(pages.data) + offset_of(pages.strides, at, head);
  if constexpr (kIsCode<T>) {
    uint32_t largest = 0;
    for (int i = 0; i < dim; ++i) largest = larger(largest, magnitude_bits(from[i]));
    const float scale = code_scale<T>(largest);
    pages.scales[offset_of(pages.scale_strides, at, head)] = scale;
    for (int i = 0; i < dim; ++i) assign(to[i], from[i] / scale);
  } else {
    for (int i = 0; i < dim; ++i) assign(to[i], from[i]);
  }
}

void run(const RopeAppendOp& op, const Step& step, Worker& worker) {
  const KvLayer& kv = step.layers[op.layer];
  const Heads heads = op.heads;
  const int group = heads.queries / heads.keys;
  worker.share(int64_t{step.tokens} * heads.keys, [&](int64_t item) {
    const int token = static_cast<int>(item / heads.keys);
    const int head = static_cast<int>(item % heads.keys);
    float* row = row_of(step, op.qkv, token);
    const auto prepared = [&](int index, const Norm& norm) {
      float* x = row + index * heads.dim;
      if (norm.kind != NormKind::none) normalize(norm, x, heads.dim, x);
      if (op.angles.width)
        (op.interleaved ? rotate_neighbours : rotate)(x, row_of(step, op.angles, token),
                                                      op.angles.width / 2);
      return x;
    };
    const int first_query = query_head_at(heads, head * group);
    for (int index = first_query; index < first_query + group; ++index) {
      float* query = prepared(index, op.query_norm);
      if (!op.query_scales.width) continue;
      const float scale = *row_of(step, op.query_scales, token);
      for (int i = 0; i < heads.dim; ++i) query[i] *= scale;
    }
    float* key = prepared(key_head_at(heads, head), op.key_norm);
    apply_profile(kv, head, heads.dim, key);
    const Sequence sequence = sequence_of_token(shape_of(step), step.starts, step.lengths, token);
    const Slot at = slot_of(step.block_table, step.table_width, kv.page_size, sequence.index,
                            sequence.place_of(token) - kv.first);
    with_dtype(kv.dtype, [&](auto tag) {
      using T = typename decltype(tag)::Type;
      append<T>(kv.keys, at, head, key, heads.dim);
      append<T>(kv.values, at, head, row + value_head_at(heads, head) * heads.dim, heads.dim);
    });
  });
}

}  // namespace
}  // namespace xpu_llm
