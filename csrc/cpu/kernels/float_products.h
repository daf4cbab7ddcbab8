// Float matrix products, which attention and float weights share.
#pragma once

#include "cpu/kernels/common.h"

namespace xpu_llm {
namespace {

// Up to this many vectors, dot products beat transposing the matrix that they all meet.
constexpr int kFewVectors = 4;

// out[n][r] = x[n] . rows[r], for N vectors and up to 16 rows. x is padded with zeros to 16s.
// Together rows share each load of x. look_ahead gets each cache line that is read.
template <int N, int Together, class T, class LookAhead>
XPU_LLM_NOINLINE void dot_rows(Matrix<const T> rows, int count, int width, Matrix<const float> x,
                               Matrix<float> out, LookAhead look_ahead) {
  Floats partial[N][kLanes];
  const int whole = width / kLanes * kLanes;
  for (int first = 0; first < count; first += Together) {
    const T* row[Together];
    Floats sums[N][Together];
    XPU_LLM_UNROLL
    for (int r = 0; r < Together; ++r) {
      row[r] = rows.row(smaller(first + r, count - 1));
      XPU_LLM_UNROLL
      for (int n = 0; n < N; ++n) sums[n][r] = splat(0);
    }
    const auto add = [&](int i, auto load_row) {
      XPU_LLM_UNROLL
      for (int r = 0; r < Together; ++r) {
        const Floats w = load_row(row[r] + i);
        XPU_LLM_UNROLL
        for (int n = 0; n < N; ++n) sums[n][r] = mul_add(w, load(x.row(n) + i), sums[n][r]);
      }
    };
    constexpr int kPerLine = 64 / sizeof(T);
    for (int i = 0; i < whole; i += kLanes) {
      if (i % kPerLine == 0) {
        XPU_LLM_UNROLL
        for (int r = 0; r < Together; ++r) look_ahead(row[r] + i);
      }
      add(i, [](const T* from) { return load(from); });
    }
    if (whole < width) add(whole, [&](const T* from) { return load_few(from, width - whole); });
    XPU_LLM_UNROLL
    for (int r = 0; r < Together; ++r) {
      XPU_LLM_UNROLL
      for (int n = 0; n < N; ++n) partial[n][first + r] = sums[n][r];
    }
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

// The largest `multiply` whose sums stay in registers, in the shape that takes the fewest loads.
constexpr int kMostRows = smaller(6, kAccumulators);
constexpr int kMostVectors = kTilesAtOnce * kAccumulators / kMostRows;

struct NoLookAhead {
  void operator()(const void*) const {}
};

// out (+)= a * b, where a is Rows by `depth` and b is `depth` by Vectors * 16. In a row of b, the
// vectors are `vector_stride` apart. look_ahead gets each cache line of b that is read.
template <int Rows, int Vectors, bool Add, class T, class LookAhead = NoLookAhead>
XPU_LLM_NOINLINE void multiply(Matrix<const float> a, Matrix<const T> b, int depth,
                               Matrix<float> out, int vector_stride, LookAhead look_ahead = {}) {
  Floats sums[Rows][Vectors];
  XPU_LLM_UNROLL
  for (int r = 0; r < Rows; ++r) {
    XPU_LLM_UNROLL
    for (int v = 0; v < Vectors; ++v) sums[r][v] = Add ? load(out.row(r) + v * kLanes) : splat(0);
  }
  for (int k = 0; k < depth; ++k) {
    XPU_LLM_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      const T* from = b.row(k) + v * vector_stride;
      if (v * kLanes * sizeof(T) % 64 == 0) look_ahead(from);
      const Floats right = load(from);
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
