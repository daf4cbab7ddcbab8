// MLA on its latent cache: attention with one KV head, whose keys are also its values.
#pragma once

#include "cpu/kernels/attention.h"
#include "cpu/kernels/rope.h"

namespace xpu_llm {
namespace {

void run(const LatentAppendOp& op, const Step& step, Worker& worker) {
  const KvLayer& kv = step.layers[op.layer];
  worker.share(step.tokens, [&](int64_t item) {
    const int token = static_cast<int>(item), dim = op.heads.latent_dim;
    float* row = row_of(step, op.input, token);
    apply_profile(kv, 0, dim, row);
    const Sequence sequence = sequence_of_token(shape_of(step), step.starts, step.lengths, token);
    const Slot at = slot_of(step.block_table, step.table_width, kv.page_size, sequence.index,
                            sequence.place_of(token) - kv.first);
    with_dtype(kv.dtype, [&](auto tag) {
      using T = typename decltype(tag)::Type;
      append<T>(kv.keys, at, 0, row, dim);
      append<T>(kv.values, at, 0, row + dim, op.heads.rope_dim);
    });
  });
}

AttentionOp as_attention(const LatentAttentionOp& op) {
  AttentionOp plain{};
  plain.output = op.output;
  plain.heads = {op.heads.queries, 1, op.heads.latent_dim + op.heads.rope_dim, false};
  plain.layer = op.layer;
  plain.causal = true;
  return plain;
}

// A thread's own memory ends in a tile of whole keys.
size_t key_tile_at(const AttentionOp& plain, const Step& step) {
  return round_up<size_t>(scratch_size(plain, step).own, 64);
}

ScratchSize scratch_size(const LatentAttentionOp& op, const Step& step) {
  const AttentionOp plain = as_attention(op);
  return {scratch_size(plain, step).shared,
          key_tile_at(plain, step) + sizeof(float) * kKeyTile * plain.heads.dim};
}

// `centers` and `spreads` may be null.
template <class T>
void widen_rows(const Pages& pages, Slot at, int count, int dim, const float* centers,
                const float* spreads, Matrix<float> out) {
  const Matrix<const T> rows = rows_at<T>(pages, at, 0);
  for (int key = 0; key < count; ++key) {
    const int64_t in_scales = offset_of(pages.scale_strides, {at.page, at.slot + key}, 0);
    const Floats scale = splat(kIsCode<T> ? pages.scales[in_scales] * kGain<T> : 1);
    for (int i = 0; i < dim; i += kLanes) {
      prefetch_far(rows.row(key) + i, kKeyTile * rows.stride * sizeof(T));
      Floats x = load_up_to(rows.row(key) + i, dim - i) * scale;
      if (spreads)
        x = mul_add(x, load_up_to(spreads + i, dim - i), load_up_to(centers + i, dim - i));
      store_up_to(out.row(key) + i, x, dim - i);
    }
  }
}

void run(const LatentAttentionOp& op, const Step& step, Worker& worker) {
  const KvLayer& kv = step.layers[op.layer];
  const AttentionOp plain = as_attention(op);
  const int latent = op.heads.latent_dim, rope = op.heads.rope_dim;
  const Matrix<float> keys{reinterpret_cast<float*>(worker.own + key_tile_at(plain, step)),
                           latent + rope};
  const auto set_query = [&](AttentionBlock& block, int row, int token, int head, RowState state) {
    float query[kMaxLatentKey];
    const int head_end = (head + 1) * (op.queries.width / op.heads.queries);
    std::memcpy(query, row_of(step, op.absorbed, token) + head * latent, latent * sizeof(float));
    std::memcpy(query + latent, row_of(step, op.queries, token) + head_end - rope,
                rope * sizeof(float));
    const float own = op.query_scales.width ? *row_of(step, op.query_scales, token) : 1;
    block.set_row(row, query, op.scale * own, nullptr, state);
  };
  attend(plain, step, worker, set_query, [&](AttentionBlock& block, KeyTile& tile, Slot at, int) {
    with_dtype(kv.dtype, [&](auto tag) {
      using T = typename decltype(tag)::Type;
      widen_rows<T>(kv.keys, at, tile.count, latent, kv.key_centers, kv.key_spreads, keys);
      widen_rows<T>(kv.values, at, tile.count, rope, nullptr, nullptr, keys.at(0, latent));
    });
    tile.is_scaled = false;
    block.add<float>(tile, keys, keys);
  });
}

}  // namespace
}  // namespace xpu_llm
