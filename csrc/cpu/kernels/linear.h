// The linear op: prepare the input once, then multiply, finish and store a strip of rows at a time.
#pragma once

#include "cpu/kernels/activations.h"
#include "cpu/kernels/float_products.h"
#include "cpu/kernels/fp8_products.h"
#include "cpu/kernels/norm.h"
#include "cpu/kernels/quantized_products.h"

namespace xpu_llm {
namespace {

// Tokens that meet a strip together. Their inputs should stay in the second-level cache.
constexpr int kTokenBlock = 128;
// Up to here each thread prepares the input for itself, which is quicker than a barrier.
constexpr int kPrivateInputTokens = 2;
constexpr int kStripRows = kTilesAtOnce * kTileRows;

// Calls body with the format's tile type, if it takes its input as int8, and says whether it does.
template <class Body>
XPU_LLM_INLINE bool with_integer_tile(Format format, Body body) {
  bool is_integer = false;
  with_format(
      format, [](auto) {},
      [&](auto tag) {
        if constexpr (!decltype(tag)::Type::kIsFloat) {
          body(tag);
          is_integer = true;
        }
      });
  return is_integer;
}

// Where each segment finds the input in the form it needs. Segments share one where they can.
struct PreparedInputs {
  PreparedInputs(const LinearOp& op, int tokens) : padded(round_up(op.input.width, kBlock)) {
    for (int s = 0; s < op.segment_count; ++s) {
      const Segment& segment = op.segments[s];
      const Segment& before = op.segments[larger(s - 1, 0)];
      is_copy[s] = s > 0 && segment.format == before.format &&
                   segment.column_scale == before.column_scale &&
                   segment.permutation == before.permutation;
      token_bytes[s] = padded * sizeof(float);
      with_integer_tile(segment.format, [&](auto tag) {
        using Block = InputBlockOf<typename decltype(tag)::Type>;
        token_bytes[s] = rounded_row_size<Block>(padded / kBlock) * sizeof(Block);
      });
      offset[s] = is_copy[s] ? offset[s - 1] : bytes;
      if (!is_copy[s]) bytes += round_up<size_t>(token_bytes[s] * tokens, 64);
    }
  }

  size_t offset_of(int segment, int64_t token) const {
    return offset[segment] + token * token_bytes[segment];
  }
  // Two rows of floats, for the steps on the way.
  size_t temporary_bytes() const { return 2 * padded * sizeof(float); }

  int padded;
  bool is_copy[kMaxSegments] = {};
  size_t token_bytes[kMaxSegments] = {};
  size_t offset[kMaxSegments] = {};
  size_t bytes = 0;
};

ScratchSize scratch_size(const LinearOp& op, const Step& step) {
  const PreparedInputs inputs(op, step.tokens);
  if (step.tokens <= kPrivateInputTokens) return {0, inputs.temporary_bytes() + inputs.bytes};
  return {inputs.bytes, inputs.temporary_bytes()};
}

// Permutes, scales and pads x into `out`, or returns x if it needs none of that.
const float* arrange_columns(const Segment& segment, const float* x, int width, int padded,
                             float* out) {
  if (!segment.permutation && !segment.column_scale && width == padded) return x;
  if (segment.permutation) {
    for (int i = 0; i < width; ++i) out[i] = x[segment.permutation[i]];
    x = out;
  }
  for (int i = 0; i < padded; i += kLanes) {
    Floats value = load_up_to(x + smaller(i, width), width - i);
    if (segment.column_scale)
      value = value * load_up_to(segment.column_scale + smaller(i, width), width - i);
    store(out + i, value);
  }
  return out;
}

void prepare_token(const LinearOp& op, const PreparedInputs& inputs, const float* x, int64_t token,
                   float* temporary, std::byte* prepared) {
  if (op.norm.kind != NormKind::none) {
    normalize(op.norm, x, op.input.width, temporary);
    x = temporary;
  }
  for (int s = 0; s < op.segment_count; ++s) {
    if (inputs.is_copy[s]) continue;
    const Segment& segment = op.segments[s];
    const auto arranged = [&] {
      return arrange_columns(segment, x, op.input.width, inputs.padded, temporary + inputs.padded);
    };
    std::byte* out = prepared + inputs.offset_of(s, token);
    const bool is_rounded = with_integer_tile(segment.format, [&](auto tag) {
      using Tile = typename decltype(tag)::Type;
      const bool is_direct = !segment.permutation && op.input.width == inputs.padded;
      const float *from = is_direct ? x : arranged(),
                  *scales = is_direct ? segment.column_scale : nullptr;
      const int blocks = inputs.padded / kBlock;
      if constexpr (Tile::kIsRotated) {
        rotate_input(from, scales, blocks, temporary + inputs.padded);
        from = temporary + inputs.padded;
        scales = nullptr;
      }
      quantize_input<Tile>(from, scales, blocks, reinterpret_cast<InputBlockOf<Tile>*>(out));
    });
    if (!is_rounded) std::memcpy(out, arranged(), inputs.token_bytes[s]);
  }
}

// These vectors are too short for the processor's own prefetcher to get going.
void look_ahead(const LinearOp& op) {
  const auto fetch = [&](const void* data, int item_bytes) {
    for (int at = 0; data && at < smaller(op.input.width, 2048) * item_bytes; at += 64)
      prefetch_far(data, at);
  };
  fetch(op.norm.weight.data, size_of(op.norm.weight.dtype));
  for (int s = 0; s < op.segment_count; ++s) fetch(op.segments[s].column_scale, sizeof(float));
}

template <class T>
void add_float_products(Matrix<const T> rows, int count, int width, Matrix<const float> x,
                        int tokens, Matrix<float> sums) {
  if (tokens <= kFewVectors) {
    alignas(64) float dots[kFewVectors][kLanes];
    with_count<kFewVectors>(tokens, [&](auto size) {
      dot_rows<size(), 1>(rows, count, width, x, {dots[0], kLanes},
                          [](const T* from) { prefetch(from, kWeightPrefetch); });
    });
    for (int t = 0; t < tokens; ++t) store(sums.row(t), load(sums.row(t)) + load(dots[t]));
    return;
  }
  alignas(64) float panel[kFloatPanelWidth * kLanes];
  for (int column = 0; column < width; column += kFloatPanelWidth) {
    const int depth = smaller(kFloatPanelWidth, width - column);
    transpose_rows(rows.at(0, column), count, depth, panel);
    add_panel_products(panel, depth, x.at(0, column), tokens, sums);
  }
}

// For `columns` that each hold a weight of every row.
template <class T>
void add_transposed_products(Matrix<const T> columns, int count, int width, Matrix<const float> x,
                             int tokens, Matrix<float> sums) {
  alignas(64) float panel[kFloatPanelWidth * kLanes];
  for (int column = 0; column < width; column += kFloatPanelWidth) {
    const int depth = smaller(kFloatPanelWidth, width - column);
    for (int i = 0; i < depth; ++i) {
      prefetch_far(columns.row(column + i), 64);
      store(panel + i * kLanes, load_up_to(columns.row(column + i), count));
    }
    add_panel_products(panel, depth, x.at(0, column), tokens, sums);
  }
}

// out[t] = bias + (the kStripRows rows from `row` on) . x[t]
void multiply_strip(const Segment& segment, int row, int width, const std::byte* x, int tokens,
                    TileSums* out) {
  const int rows = smaller(kStripRows, segment.rows - row), tiles = ceil_div(rows, kTileRows);
  const int blocks = ceil_div(width, kBlock);
  for (int r = 0; r < tiles; ++r) {
    const int first = r * kTileRows;
    const Floats bias =
        segment.bias.data ? load_up_to(segment.bias, row + first, rows - first) : splat(0);
    for (int t = 0; t < tokens; ++t) out[t].tile[r] = bias;
  }
  const Matrix<const float> floats{reinterpret_cast<const float*>(x), blocks * kBlock};
  const Matrix<float> sums{reinterpret_cast<float*>(out), kStripRows};
  with_format(
      segment.format,
      [&](auto tag) {
        using T = typename decltype(tag)::Type;
        const Matrix<const T> weights{static_cast<const T*>(segment.data),
                                      segment.transposed ? segment.rows : width};
        for (int first = 0; first < rows; first += kTileRows) {
          const int count = smaller(kTileRows, rows - first);
          if (segment.transposed) {
            add_transposed_products(weights.at(0, row + first), count, width, floats, tokens,
                                    sums.at(0, first));
          } else {
            add_float_products(weights.at(row + first, 0), count, width, floats, tokens,
                               sums.at(0, first));
          }
        }
      },
      [&](auto tag) {
        using Tile = typename decltype(tag)::Type;
        const auto stored = tiles_of<Tile>(segment, blocks).from(row / kTileRows, 0);
        if constexpr (Tile::kIsFloat) {
          for (int r = 0; r < tiles; ++r)
            add_fp8_products(stored.from(r, 0), blocks, floats, tokens, sums.at(0, r * kTileRows));
        } else {
          add_quantized_products(stored, tiles, blocks,
                                 reinterpret_cast<const InputBlockOf<Tile>*>(x), tokens, out);
        }
      });
}

void run(const LinearOp& op, const Step& step, Worker& worker) {
  const PreparedInputs inputs(op, step.tokens);
  const bool is_private = step.tokens <= kPrivateInputTokens;
  std::byte* prepared = is_private ? worker.own + inputs.temporary_bytes() : worker.shared;
  const auto prepare = [&](int64_t token) {
    if (!is_private) prefetch_floats(row_of(step, op.input, token), op.input.width, op.input.width);
    prepare_token(op, inputs, row_of(step, op.input, token), token,
                  reinterpret_cast<float*>(worker.own), prepared);
  };
  if (is_private) {
    for (int token = 0; token < step.tokens; ++token) prepare(token);
  } else {
    worker.share(step.tokens, prepare);
  }

  int strips = 0;
  for (int s = 0; s < (op.gated ? 1 : op.segment_count); ++s)
    strips += ceil_div(op.segments[s].rows, kStripRows);

  worker.share(int64_t{strips} * ceil_div(step.tokens, kTokenBlock), [&](int64_t item) {
    const int first_token = static_cast<int>(item / strips) * kTokenBlock;
    const int tokens = smaller(kTokenBlock, step.tokens - first_token);
    int row = static_cast<int>(item % strips) * kStripRows;
    int s = 0, column = op.first_column;
    for (; row >= op.segments[s].rows; ++s) {
      row -= round_up(op.segments[s].rows, kStripRows);
      column += op.segments[s].rows;
    }
    const auto product = [&](int segment, TileSums* out) {
      multiply_strip(op.segments[segment], row, op.input.width,
                     prepared + inputs.offset_of(segment, first_token), tokens, out);
    };
    // The results go to as many rows as there are tokens, too far apart for the processor to guess.
    for (int t = 0; t < tokens; ++t)
      prefetch_floats(row_of(step, op.output, first_token + t) + column + row, 0, kStripRows);
    TileSums sums[kTokenBlock], ups[kTokenBlock];
    product(s, sums);
    if (op.gated) product(1, ups);

    const int rows = smaller(kStripRows, op.segments[s].rows - row);
    for (int t = 0; t < tokens; ++t) {
      float* out = row_of(step, op.output, first_token + t) + column + row;
      for (int r = 0, count = rows; count > 0; ++r, count -= kTileRows, out += kTileRows) {
        Floats y = activate(op.activation, sums[t].tile[r]);
        if (op.gated) y = y * ups[t].tile[r];
        y = y * splat(op.scale);
        if (op.combine == Combine::add) y = y + load_up_to(out, count);
        if (op.combine == Combine::multiply) y = y * load_up_to(out, count);
        store_up_to(out, y, count);
      }
    }
  });
}

}  // namespace
}  // namespace xpu_llm
