// The attention op: cuts the work into blocks of queries and spans of keys, and joins the spans.
#pragma once

#include "cpu/kernels/attention_block.h"

namespace xpu_llm {
namespace {

// Rows in a block: enough that converting a tile of keys is a small part of using it.
constexpr int kBlockRows = 192;
// For heads of over 256 channels, whose block would not stay in the second-level cache.
constexpr int kWideBlockRows = 64;
// Keys are split until there are this many pieces of work. It is not the number of threads, so
// that results don't depend on that.
constexpr int kWantedPieces = 96;
constexpr size_t kRowsAhead = 4;

struct AttentionShape {
  AttentionShape(const AttentionOp& op, const Step& step)
      : group(heads_together(op)),
        groups(op.heads.queries / group),
        block_tokens(
            smaller(step.max_queries,
                    larger(1, (op.heads.dim > 256 ? kWideBlockRows : kBlockRows) / group))),
        blocks(ceil_div(step.max_queries, block_tokens)),
        pieces(int64_t{step.sequences} * groups * blocks),
        partial_floats(op.heads.dim + 2) {
    const int keys = op.window ? smaller(op.window, step.max_length) : step.max_length;
    const int wanted = static_cast<int>(ceil_div<int64_t>(kWantedPieces, pieces));
    // Each span starts with cold reads, so more keys make for longer spans as well as more.
    const int worthwhile = static_cast<int>(sqrtf(static_cast<float>(keys / kKeyTile)));
    spans = blocks > 1 ? 1 : larger(1, smaller(wanted, worthwhile));
  }

  int group;
  int groups;
  int block_tokens;
  int blocks;
  int64_t pieces;
  int partial_floats;  // a span's output, then its largest score and total weight
  int spans;
};

ScratchSize scratch_size(const AttentionOp& op, const Step& step) {
  const AttentionShape shape(op, step);
  const size_t partials = shape.spans > 1 ? size_t{1} * step.tokens * op.heads.queries : 0;
  return {partials * shape.spans * shape.partial_floats * sizeof(float),
          AttentionBlock::bytes(shape.block_tokens * shape.group, op.heads.dim)};
}

void gather_scales(const Pages& pages, Slot at, int head, int count, float gain, float* out) {
  const float* scales = pages.scales + offset_of(pages.scale_strides, at, head);
  if (count == kKeyTile && pages.scale_strides.slot == 1) {
    for (int i = 0; i < kKeyTile; i += kLanes) {
      prefetch(scales + i, kKeyTile * sizeof(float));
      store(out + i, load(scales + i) * splat(gain));
    }
    return;
  }
  for (int i = 0; i < count; ++i) out[i] = scales[i * pages.scale_strides.slot] * gain;
  for (int i = count; i < kKeyTile; ++i) out[i] = 0;
}

// The keys that one block of queries attends to.
struct KeySpan {
  int sequence;
  int kv_head;
  int first_query_head;
  const uint8_t* mask;
  const int32_t* positions;
  int begin;
  int end;

  int position_of(int key) const { return positions ? positions[key] : key; }
};

// Ends the tile with its block, and sets its horizon.
void fit_to_block(BlockPattern pattern, const KeySpan& span, KeyTile& tile) {
  const int key_block = span.position_of(tile.first) / pattern.size;
  while (span.position_of(tile.first + tile.count - 1) / pattern.size != key_block) --tile.count;
  tile.horizon = is_vertical(pattern, span.first_query_head, key_block)
                     ? INT64_MAX
                     : (int64_t{key_block} + pattern.local) * pattern.size;
}

// Keys that the mask or the pattern hides are never read, so they may hold anything.
template <class Add>
void each_tile(const AttentionBlock& block, const AttentionOp& op, const Step& step,
               const KeySpan& span, Add add) {
  const KvLayer& kv = step.layers[op.layer];
  const uint8_t* mask = span.mask;
  const int sequence = span.sequence, end = span.end;
  KeyTile tile;
  for (tile.first = span.begin; tile.first < end; tile.first += tile.count) {
    if (mask && !mask[tile.first]) {
      tile.count = 1;
      continue;
    }
    const Slot at =
        slot_of(step.block_table, step.table_width, kv.page_size, sequence, tile.first - kv.first);
    tile.count = smaller(smaller(kKeyTile, end - tile.first), kv.page_size - at.slot);
    if (mask) {
      int shown = 1;
      while (shown < tile.count && mask[tile.first + shown]) ++shown;
      tile.count = shown;
    }
    if (op.blocks.size) {
      fit_to_block(op.blocks, span, tile);
      if (!block.any_row_sees(tile)) continue;
    }
    if (op.slopes.data) {
      for (int i = 0; i < kKeyTile; ++i)
        tile.positions[i] =
            i < tile.count ? static_cast<float>(span.position_of(tile.first + i)) : 0;
    }
    add(tile, at);
  }
}

template <class T>
Matrix<const T> rows_at(const Pages& pages, Slot at, int head) {
  return {static_cast<const T*>(pages.data) + offset_of(pages.strides, at, head),
          pages.strides.slot};
}

// What bends a row's scores.
void add_head_terms(const AttentionOp& op, const KvLayer& kv, int head, int kv_head,
                    const float* query, RowState& state) {
  if (op.slopes.data) state.slope = element(op.slopes, head);
  // A plain softmax ignores what is added to all of its scores.
  if (kv.key_centers && (op.softcap != 0 || op.sinks.data)) {
    const int dim = op.heads.dim;
    Floats sum = splat(0);
    for (int i = 0; i < dim; i += kLanes)
      sum = mul_add(load_up_to(query + i, dim - i),
                    load_up_to(kv.key_centers + kv_head * dim + i, dim - i), sum);
    state.shift = sum_lanes(sum) * op.scale;
  }
}

// A query that saw no key gives zeros.
void store_divided(const float* sums, float total, int dim, float* out) {
  const float inverse = total == 0 ? 0 : 1 / total;
  for (int i = 0; i < dim; ++i) out[i] = sums[i] * inverse;
}

void reduce_splits(const float* partials, const AttentionShape& shape, int dim, float* out) {
  const auto span = [&](int index) { return partials + index * shape.partial_floats; };
  float largest = span(0)[dim], total = 0;
  for (int s = 1; s < shape.spans; ++s) largest = larger(largest, span(s)[dim]);
  for (int i = 0; i < dim; ++i) out[i] = 0;
  for (int s = 0; s < shape.spans; ++s) {
    const float weight = expf(span(s)[dim] - largest);
    total += weight * span(s)[dim + 1];
    for (int i = 0; i < dim; ++i) out[i] += weight * span(s)[i];
  }
  store_divided(out, total, dim, out);
}

// `set_query(block, row, token, head, state)` starts a row, and `add(block, tile, at, kv_head)`
// gives the block a tile of keys and values.
template <class SetQuery, class Add>
void attend(const AttentionOp& op, const Step& step, Worker& worker, SetQuery set_query, Add add) {
  const AttentionShape shape(op, step);
  const KvLayer& kv = step.layers[op.layer];
  const int dim = op.output.width / op.heads.queries;
  const auto partials_of = [&](int64_t token, int head) {
    return reinterpret_cast<float*>(worker.shared) +
           (token * op.heads.queries + head) * shape.spans * shape.partial_floats;
  };

  worker.share(shape.pieces * shape.spans, [&](int64_t item) {
    const int span = static_cast<int>(item % shape.spans);
    item /= shape.spans;
    // Later queries see more keys, so they go first and the last pieces are short.
    const int first_query =
        (shape.blocks - 1 - static_cast<int>(item % shape.blocks)) * shape.block_tokens;
    item /= shape.blocks;
    const int first_head = static_cast<int>(item % shape.groups) * shape.group;
    const int kv_head = first_head / (op.heads.queries / op.heads.keys);
    const Sequence sequence = sequence_at(shape_of(step), step.starts, step.lengths,
                                          static_cast<int>(item / shape.groups));
    const int rows = smaller(shape.block_tokens, sequence.queries - first_query) * shape.group;
    if (rows <= 0) return;
    const auto token_of = [&](int row) {
      return sequence.first_token + first_query + row / shape.group;
    };
    const auto head_of = [&](int row) { return first_head + row % shape.group; };

    const uint8_t* mask =
        step.mask ? step.mask + sequence.index * step.mask_sequence_stride : nullptr;
    const bool mask_per_query = mask && step.mask_query_stride;
    const int32_t* positions = step.key_positions && uses_positions(op)
                                   ? step.key_positions + int64_t{sequence.index} * step.max_length
                                   : nullptr;
    KeySpan keys{sequence.index, kv_head, first_head, mask_per_query ? nullptr : mask,
                 positions,      0,       0};
    AttentionBlock block(worker.own, rows, op.heads.dim, dim, op.softcap);
    for (int row = 0; row < rows; ++row) {
      const int token = token_of(row), place = sequence.place_of(token);
      prefetch_floats(row_of(step, op.output, token), head_of(row) * dim, dim);
      RowState state{
          mask_per_query ? mask + (token - sequence.first_token) * step.mask_query_stride : nullptr,
          larger(kv.first, op.window ? place + 1 - op.window : 0),
          op.causal ? place + 1 : sequence.length, keys.position_of(place)};
      if (op.sinks.data && span == 0) {
        // A sink counts as a first key, whose value is zero.
        state.largest = larger(element(op.sinks, head_of(row)), state.largest);
        state.total = 1;
      }
      set_query(block, row, token, head_of(row), state);
    }

    const int begin = block.state(0).begin, end = block.state(rows - 1).end;
    const int span_keys = round_up(ceil_div(end - begin, shape.spans), kLanes);
    keys.begin = begin + span * span_keys;
    keys.end = smaller(end, keys.begin + span_keys);
    each_tile(block, op, step, keys,
              [&](KeyTile& tile, Slot at) { add(block, tile, at, kv_head); });

    for (int row = 0; row < rows; ++row) {
      const RowState& state = block.state(row);
      if (shape.spans == 1) {
        store_divided(block.output(row), state.total, dim,
                      row_of(step, op.output, token_of(row)) + head_of(row) * dim);
        continue;
      }
      float* partial = partials_of(token_of(row), head_of(row)) + span * shape.partial_floats;
      std::memcpy(partial, block.output(row), dim * sizeof(float));
      partial[dim] = state.largest;
      partial[dim + 1] = state.total;
    }
  });

  if (shape.spans == 1) return;
  worker.share(int64_t{step.tokens} * op.heads.queries, [&](int64_t item) {
    const int64_t token = item / op.heads.queries;
    const int head = static_cast<int>(item % op.heads.queries);
    reduce_splits(partials_of(token, head), shape, dim,
                  row_of(step, op.output, token) + head * dim);
  });
}

void run(const AttentionOp& op, const Step& step, Worker& worker) {
  const KvLayer& kv = step.layers[op.layer];
  const int dim = op.heads.dim, group = op.heads.queries / op.heads.keys;
  const auto set_query = [&](AttentionBlock& block, int row, int token, int head, RowState state) {
    const int kv_head = head / group;
    const float* query = row_of(step, op.queries, token) + query_head_at(op.heads, head) * dim;
    prefetch_floats(query, kRowsAhead * op.queries.width, dim);
    add_head_terms(op, kv, head, kv_head, query, state);
    block.set_row(row, query, op.scale, kv.key_spreads ? kv.key_spreads + kv_head * dim : nullptr,
                  state);
  };
  attend(op, step, worker, set_query, [&](AttentionBlock& block, KeyTile& tile, Slot at, int head) {
    with_dtype(kv.dtype, [&](auto tag) {
      using T = typename decltype(tag)::Type;
      tile.is_scaled = kIsCode<T>;
      if (tile.is_scaled) {
        gather_scales(kv.keys, at, head, tile.count, kGain<T>, tile.key_scales);
        gather_scales(kv.values, at, head, tile.count, kGain<T>, tile.value_scales);
      }
      block.add(tile, rows_at<T>(kv.keys, at, head), rows_at<T>(kv.values, at, head));
    });
  });
}

}  // namespace
}  // namespace xpu_llm
