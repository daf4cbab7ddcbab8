// The linear op: prepare the input once, then multiply, finish and store a strip of rows at a time.
#pragma once

#include "cpu/kernels/activations.h"
#include "cpu/kernels/float_strips.h"
#include "cpu/kernels/fp8_products.h"
#include "cpu/kernels/norm.h"
#include "cpu/kernels/quantized_products.h"
#ifdef XPU_LLM_WITH_EXTENSIONS
#include "cpu/kernels/bf16_products.h"
#endif

namespace xpu_llm {
namespace {

// Tokens that meet a strip together. Their inputs should stay in the second-level cache.
constexpr int kTokenBlock = 128;
// Up to here each thread prepares the input for itself, which is quicker than a barrier.
constexpr int kPrivateInputTokens = 2;
// A router's input stays unrounded, so that a token gets the same experts in a prompt as alone.
constexpr int kMostRouterRows = 512;
using StripSums = Floats[kTokenBlock * kFloatStripTiles];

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

// A cache line more, or rows of 4 KB would all compete for the same sets.
constexpr int float_row_size(int padded) { return padded + kBlock; }

// Weights that the model keeps in float32 stay so.
bool takes_bf16(const Segment& segment, Extensions extensions) {
  return kHasExtensions && extensions.bf16 && segment.format != Format::f32 &&
         !segment.transposed && !with_integer_tile(segment.format, [](auto) {});
}

// Rows of tiles that are multiplied together.
int strip_tiles(const LinearOp& op, int tokens, Extensions extensions) {
  bool is_wide = tokens >= kManyTokens;
  for (int s = 0; is_wide && s < op.segment_count; ++s)
    is_wide = !with_integer_tile(op.segments[s].format, [](auto) {}) &&
              !takes_bf16(op.segments[s], extensions);
  return is_wide ? kFloatStripTiles : kTilesAtOnce;
}

// Where each segment finds the input in the form it needs. Segments share one where they can.
struct PreparedInputs {
  // No `extensions` take more bytes than none.
  PreparedInputs(const LinearOp& op, int tokens, Extensions extensions = {})
      : padded(round_up(op.input.width, kBlock)), extensions(extensions) {
    for (int s = 0; s < op.segment_count; ++s) {
      const Segment& segment = op.segments[s];
      const Segment& before = op.segments[larger(s - 1, 0)];
      is_copy[s] =
          s > 0 && segment.format == before.format && segment.column_scale == before.column_scale &&
          segment.permutation == before.permutation && segment.transposed == before.transposed;
      token_bytes[s] =
          float_row_size(padded) * (takes_bf16(segment, extensions) ? sizeof(Bf16) : sizeof(float));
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
  Extensions extensions;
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
#ifdef XPU_LLM_WITH_EXTENSIONS
    if (takes_bf16(segment, inputs.extensions)) {
      store_as_bf16(arranged(), inputs.padded, reinterpret_cast<Bf16*>(out));
      continue;
    }
#endif
    if (!is_rounded) std::memcpy(out, arranged(), inputs.padded * sizeof(float));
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

// out[t] = bias + (the strip from `row` on) . x[t], where out.stride is its strip_tiles.
void multiply_strip(const Segment& segment, int row, int width, const std::byte* x, int tokens,
                    Matrix<Floats> out, Extensions extensions) {
  const int strip_rows = static_cast<int>(out.stride) * kTileRows;
  const int rows = smaller(strip_rows, segment.rows - row), tiles = ceil_div(rows, kTileRows);
  const int blocks = ceil_div(width, kBlock);
  for (int r = 0; r < tiles; ++r) {
    const int first = r * kTileRows;
    const Floats bias =
        segment.bias.data ? load_up_to(segment.bias, row + first, rows - first) : splat(0);
    for (int t = 0; t < tokens; ++t) out.row(t)[r] = bias;
  }
  const Matrix<const float> floats{reinterpret_cast<const float*>(x),
                                   float_row_size(blocks * kBlock)};
  const Matrix<float> sums{reinterpret_cast<float*>(out.data), strip_rows};
#ifdef XPU_LLM_WITH_EXTENSIONS
  if (takes_bf16(segment, extensions)) {
    const Matrix<const Bf16> rounded{reinterpret_cast<const Bf16*>(x), floats.stride};
    return add_bf16_strip(segment, row, rows, width, rounded, tokens, sums, extensions.amx);
  }
#endif
  with_format(
      segment.format,
      [&](auto tag) {
        using T = typename decltype(tag)::Type;
        const Matrix<const T> weights{static_cast<const T*>(segment.data),
                                      segment.transposed ? segment.rows : width};
        if (segment.transposed) {
          add_transposed_products(weights.at(0, row), rows, width, floats, tokens, sums);
        } else {
          add_float_products(weights.at(row, 0), rows, width, floats, tokens, sums);
        }
      },
      [&](auto tag) {
        using Tile = typename decltype(tag)::Type;
        const auto stored = tiles_of<Tile>(segment, blocks).from(row / kTileRows, 0);
        if constexpr (Tile::kIsFloat) {
          add_fp8_products(stored, tiles, blocks, floats, tokens, sums);
        } else {
          add_quantized_products(stored, tiles, blocks,
                                 reinterpret_cast<const InputBlockOf<Tile>*>(x), tokens, out.data,
                                 extensions.amx);
        }
      });
}

void run(const LinearOp& op, const Step& step, Worker& worker) {
  Extensions extensions = worker.extensions;
  const bool is_narrow = op.segment_count == 1 && op.segments[0].rows <= kMostRouterRows;
  extensions.bf16 = extensions.bf16 && step.tokens >= kManyTokens && !is_narrow;
  const PreparedInputs inputs(op, step.tokens, extensions);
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

  const int tiles = strip_tiles(op, step.tokens, extensions), strip_rows = tiles * kTileRows;
  int strips = 0;
  for (int s = 0; s < (op.gated ? 1 : op.segment_count); ++s)
    strips += ceil_div(op.segments[s].rows, strip_rows);

  worker.share(int64_t{strips} * ceil_div(step.tokens, kTokenBlock), [&](int64_t item) {
    const int first_token = static_cast<int>(item / strips) * kTokenBlock;
    const int tokens = smaller(kTokenBlock, step.tokens - first_token);
    int row = static_cast<int>(item % strips) * strip_rows;
    int s = 0, column = op.first_column;
    for (; row >= op.segments[s].rows; ++s) {
      row -= round_up(op.segments[s].rows, strip_rows);
      column += op.segments[s].rows;
    }
    const auto product = [&](int segment, Floats* out) {
      multiply_strip(op.segments[segment], row, op.input.width,
                     prepared + inputs.offset_of(segment, first_token), tokens, {out, tiles},
                     extensions);
    };
    // The results go to as many rows as there are tokens, too far apart for the processor to guess.
    for (int t = 0; t < tokens; ++t)
      prefetch_floats(row_of(step, op.output, first_token + t) + column + row, 0, strip_rows);
    StripSums sums, ups;
    product(s, sums);
    if (op.gated) product(1, ups);

    const int rows = smaller(strip_rows, op.segments[s].rows - row);
    for (int t = 0; t < tokens; ++t) {
      float* out = row_of(step, op.output, first_token + t) + column + row;
      for (int r = 0, count = rows; count > 0; ++r, count -= kTileRows, out += kTileRows) {
        Floats y = activate(op.activation, sums[t * tiles + r]);
        if (op.gated) y = y * ups[t * tiles + r];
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
