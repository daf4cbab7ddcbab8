// Float matrix products, which attention and float weights share.
#pragma once

#include "cpu/kernels/common.h"

namespace xpu_llm {
namespace {

// Up to this many vectors, dot products beat transposing the matrix that they all meet.
constexpr int kFewVectors = 4;

// out[n][r] = x[n] . rows[r], for N vectors and up to 16 rows. x is padded with zeros to 16s.
// Each read prefetches `ahead` bytes further on.
template <int N, class T>
XPU_LLM_NOINLINE void dot_rows(Matrix<const T> rows, int count, int width, Matrix<const float> x,
                               Matrix<float> out, size_t ahead) {
  Floats partial[N][kLanes];
  const int whole = width / kLanes * kLanes;
  for (int r = 0; r < count; ++r) {
    const T* row = rows.row(r);
    Floats sums[N];
    XPU_LLM_UNROLL
    for (int n = 0; n < N; ++n) sums[n] = splat(0);
    const auto add = [&](int i, Floats w) {
      XPU_LLM_UNROLL
      for (int n = 0; n < N; ++n) sums[n] = mul_add(w, load(x.row(n) + i), sums[n]);
    };
    for (int i = 0; i < whole; i += kLanes) {
      prefetch(row + i, ahead);
      add(i, load(row + i));
    }
    if (whole < width) add(whole, load_few(row + whole, width - whole));
    XPU_LLM_UNROLL
    for (int n = 0; n < N; ++n) partial[n][r] = sums[n];
  }
  for (int n = 0; n < N; ++n) {
    for (int r = count; r < kLanes; ++r) partial[n][r] = splat(0);
    store(out.row(n), sum_each(partial[n]));
  }
}

// panel[i][r] = rows[r][i], for up to 16 rows; the rest is zero. Writes `width` rounded up to 16s.
template <class T>
XPU_LLM_NOINLINE void transpose_rows(Matrix<const T> rows, int count, int width, float* panel) {
  for (int i = 0; i < width; i += kLanes) {
    Floats square[kLanes];
    for (int r = 0; r < kLanes; ++r)
      square[r] = r < count ? load_up_to(rows.row(r) + i, width - i) : splat(0);
    store_transposed(panel + i * kLanes, square);
  }
}

// out (+)= a * b, where a is Rows by `depth` and b is `depth` by Vectors * 16.
template <int Rows, int Vectors, bool Add, class T>
XPU_LLM_NOINLINE void multiply(Matrix<const float> a, Matrix<const T> b, int depth,
                               Matrix<float> out) {
  Floats sums[Rows][Vectors];
  XPU_LLM_UNROLL
  for (int r = 0; r < Rows; ++r) {
    XPU_LLM_UNROLL
    for (int v = 0; v < Vectors; ++v) sums[r][v] = Add ? load(out.row(r) + v * kLanes) : splat(0);
  }
  for (int k = 0; k < depth; ++k) {
    XPU_LLM_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      const Floats right = load(b.row(k) + v * kLanes);
      XPU_LLM_UNROLL
      for (int r = 0; r < Rows; ++r) sums[r][v] = mul_add(splat(a.row(r)[k]), right, sums[r][v]);
    }
  }
  XPU_LLM_UNROLL
  for (int r = 0; r < Rows; ++r) {
    XPU_LLM_UNROLL
    for (int v = 0; v < Vectors; ++v) store(out.row(r) + v * kLanes, sums[r][v]);
  }
}

}  // namespace
}  // namespace xpu_llm
