#pragma once

#include "cpu/kernels/common.h"

namespace xpu_llm {
namespace {

// e^x for x <= 0, within 3e-7, and exactly 0 from -88 down. NaN comes through.
XPU_LLM_INLINE Floats exp_of_negative(Floats x) {
  x = maximum(splat(-88.0f), x);
  // Adding this rounds to a whole power of two, and leaves its biased exponent in the low bits.
  const Floats magic = splat(12582912.0f + 127.0f);
  const Floats shifted = mul_add(x, splat(1.44269504f), magic);
  const Floats power = shifted - magic;
  const Floats rest =
      mul_add(power, splat(2.12194440e-4f), mul_add(power, splat(-0.693359375f), x));
  Floats series = splat(1.0f / 720);
  series = mul_add(series, rest, splat(1.0f / 120));
  series = mul_add(series, rest, splat(1.0f / 24));
  series = mul_add(series, rest, splat(1.0f / 6));
  series = mul_add(series, rest, splat(0.5f));
  series = mul_add(series, rest, splat(1.0f));
  series = mul_add(series, rest, splat(1.0f));
  return series * shift_into_exponent(shifted);
}

XPU_LLM_INLINE Floats negated(Floats x) { return splat(0) - x; }
XPU_LLM_INLINE Floats magnitude(Floats x) { return maximum(negated(x), x); }

XPU_LLM_INLINE Floats sigmoid(Floats x) {
  const Floats small = exp_of_negative(negated(magnitude(x)));
  return if_less(x, splat(0), small, splat(1)) / (splat(1) + small);
}

XPU_LLM_INLINE Floats tanh_of(Floats x) { return mul_add(sigmoid(x + x), splat(2), splat(-1)); }

// The standard normal distribution, by Abramowitz and Stegun's formula 7.1.26 for erf.
XPU_LLM_INLINE Floats normal_cdf(Floats x) {
  const Floats z = magnitude(x) * splat(0.70710678f);
  const Floats t = splat(1) / mul_add(z, splat(0.3275911f), splat(1));
  Floats series = splat(1.061405429f);
  series = mul_add(series, t, splat(-1.453152027f));
  series = mul_add(series, t, splat(1.421413741f));
  series = mul_add(series, t, splat(-0.284496736f));
  series = mul_add(series, t, splat(0.254829592f));
  const Floats tail = series * t * exp_of_negative(negated(z * z)) * splat(0.5f);
  return if_less(x, splat(0), tail, splat(1) - tail);
}

XPU_LLM_INLINE Floats activate(Activation activation, Floats x) {
  switch (activation) {
    case Activation::silu:
      return x * sigmoid(x);
    case Activation::gelu:
      return x * normal_cdf(x);
    case Activation::gelu_tanh:
      return x * sigmoid(x * mul_add(x * x, splat(0.0713548163f), splat(1.5957691216f)));
    case Activation::relu:
      return maximum(splat(0), x);
    case Activation::relu2:
      return maximum(splat(0), x) * maximum(splat(0), x);
    case Activation::sigmoid:
      return sigmoid(x);
    case Activation::quick_gelu:
      return x * sigmoid(x * splat(1.702f));
    case Activation::none:
      break;
  }
  return x;
}

}  // namespace
}  // namespace xpu_llm
