// A depthwise convolution over time, for a run of channels at once.
#pragma once

#include "cpu/kernels/activations.h"

namespace xpu_llm {
namespace {

constexpr int kConvChannels = 256;

// Calls body with a typed pointer and `size`, which is a constant where it is the usual 4: the
// compiler can then vectorize a loop that takes interleaved values apart.
template <class Body>
void with_interleaved(const void* data, DType dtype, int size, Body body) {
  with_dtype(dtype, [&](auto tag) {
    using T = typename decltype(tag)::Type;
    if constexpr (!kIsCode<T>) {
      T* typed = static_cast<T*>(const_cast<void*>(data));
      size == 4 ? body(typed, std::integral_constant<int, 4>{}) : body(typed, size);
    }
  });
}

// to[j][c] = from[first + c][size - taken + j], for a [channel, size] tensor.
void take_last(const void* from, DType dtype, int64_t first, int channels, int size, int taken,
               float (*to)[kConvChannels]) {
  with_interleaved(from, dtype, size, [&](const auto* typed, auto stride) {
    typed += first * stride;
    for (int j = 0; j < taken; ++j) {
      const auto* __restrict column = typed + stride - taken + j;
      float* __restrict row = to[j];
      for (int64_t c = 0, end = channels; c < end; ++c) row[c] = to_float(column[c * stride]);
    }
  });
}

void run(const CausalConvOp& op, const Step& step, Worker& worker) {
  static constexpr float kZeros[kConvChannels] = {};
  const Recurrent& state = step.layers[op.layer].recurrent;
  const int width = op.output.width, runs = ceil_div(width, kConvChannels);
  worker.share(int64_t{step.sequences} * runs, [&](int64_t item) {
    const Sequence sequence =
        sequence_at(shape_of(step), step.starts, step.lengths, static_cast<int>(item / runs));
    const int first = static_cast<int>(item % runs) * kConvChannels;
    const int channels = smaller(kConvChannels, width - first), size = state.input_count;
    const int64_t in_state =
        int64_t{step.slots ? step.slots[sequence.index] : sequence.index} * width + first;
    const int taken = smaller(size, op.taps);
    alignas(64) float weights[kMaxTaps][kConvChannels], past[kMaxTaps][kConvChannels];
    take_last(op.weight.data, op.weight.dtype, first, channels, op.taps, op.taps, weights);
    take_last(state.inputs, state.dtype, in_state, channels, size, taken, past);
    // Negative tokens come before the step.
    const auto input = [&](int t) -> const float* {
      if (t < 0) return past[taken + t];
      const int token = sequence.first_token + t;
      const bool is_padding =
          is_hidden(last_mask_row(step), step.mask_sequence_stride, sequence, token);
      return is_padding ? kZeros : row_of(step, op.input, token) + op.first_column + first;
    };

    for (int t = 0; t < sequence.queries; ++t) {
      const float* window[kMaxTaps];
      for (int j = 0; j < op.taps; ++j) window[j] = input(t - op.taps + 1 + j);
      float* out = row_of(step, op.output, sequence.first_token + t) + first;
      if (t + 2 < sequence.queries) {
        prefetch_floats(row_of(step, op.input, sequence.first_token + t + 2),
                        op.first_column + first, channels);
        prefetch_floats(out, 2 * width, channels);
      }
      for (int c = 0; c < channels; c += kLanes) {
        Floats sum = op.bias.data ? load_up_to(op.bias, first + c, channels - c) : splat(0);
        for (int j = 0; j < op.taps; ++j)
          sum = mul_add(load_up_to(weights[j] + c, channels - c),
                        load_up_to(window[j] + c, channels - c), sum);
        store_up_to(out + c, activate(op.activation, sum), channels - c);
      }
    }

    with_interleaved(state.inputs, state.dtype, size, [&](auto* typed, auto stride) {
      auto* __restrict to = typed + in_state * stride;
      const int kept = larger(0, size - sequence.queries);
      if (taken == stride) {
        const float* rows[kMaxTaps];
        for (int j = 0; j < stride; ++j) rows[j] = input(sequence.queries - size + j);
        for (int c = 0; c < channels; ++c)
          for (int j = 0; j < stride; ++j) assign(to[c * stride + j], rows[j][c]);
        return;
      }
      for (int j = 0; j < stride; ++j) {
        const float* row = j < kept ? nullptr : input(sequence.queries - size + j);
        for (int c = 0; c < channels; ++c) {
          if (row)
            assign(to[c * stride + j], row[c]);
          else
            to[c * stride + j] = to[c * stride + j + sequence.queries];
        }
      }
    });
  });
}

}  // namespace
}  // namespace xpu_llm
