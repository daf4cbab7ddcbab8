// Activations, and the ops that gate some columns by others.
#pragma once

#include "sycl/kernels/common.h"

namespace xpu_llm {

XPU_LLM_INLINE float sigmoid(float x) { return 1.0f / (1.0f + sycl::exp(smaller(-x, 80.0f))); }

XPU_LLM_INLINE float softplus(float x) { return x > 20 ? x : sycl::log1p(sycl::exp(x)); }

XPU_LLM_INLINE float activate(Activation activation, float x) {
  float inner = x;
  switch (activation) {
    case Activation::none:
      return x;
    case Activation::gelu:
      return 0.5f * x * (1.0f + sycl::erf(x * 0.70710678f));
    case Activation::relu:
      return x < 0 ? 0.0f : x;
    case Activation::relu2:
      return x < 0 ? 0.0f : x * x;
    case Activation::gelu_tanh:
      inner = x * (1.5957691216f + 0.0713548163f * x * x);
      break;
    case Activation::quick_gelu:
      inner = 1.702f * x;
      break;
    case Activation::silu:
    case Activation::sigmoid:
      break;
  }
  return (activation == Activation::sigmoid ? 1.0f : x) * sigmoid(inner);
}

struct GateBody {
  static void run(const Gate<GateBody>& args, Item item) {
    const GateShape& shape = args.shape;
    const int index = item.group * args.kItems + item.index;
    if (index >= shape.outputs) return;
    const auto limited = [&](float x) { return x > shape.limit && x < INFINITY ? shape.limit : x; };
    if (!shape.has_ups) {
      args.output[index] = activate(shape.activation, limited(args.input[index]));
      return;
    }
    const float* x = args.input + row_offset(index / shape.width, 2 * shape.width);
    const int column = index % shape.width, at = shape.interleaved ? 2 * column : column;
    const float up = -limited(-limited(x[at + (shape.interleaved ? 1 : shape.width)]));
    args.output[index] = activate(shape.activation, limited(x[at])) * (up + shape.up_offset);
  }
};

struct GatherBody {
  static void run(const Gather<GatherBody>& args, Item item) {
    const GatherShape& shape = args.shape;
    const int index = item.group * args.kItems + item.index;
    if (index >= shape.outputs) return;
    const int column = index % shape.width;
    const float* x = args.input + row_offset(index / shape.width, shape.input_width);
    const int in_run = shape.broadcasts ? 0 : column % shape.run;
    const float y = activate(shape.activation, x[args.starts[column / shape.run] + in_run]);
    float& out = args.output[index];
    out = shape.combine == Combine::store ? y : shape.combine == Combine::add ? out + y : out * y;
  }
};

struct ScaleBody {
  static void run(const Scale<ScaleBody>& args, Item item) {
    const int index = item.group * args.kItems + item.index;
    if (index >= args.outputs) return;
    const int run = index % args.width / args.run;
    args.output[index] *=
        args.scale * (args.factors ? element(args.factors, args.dtype, run) : 1.0f);
  }
};

}  // namespace xpu_llm
