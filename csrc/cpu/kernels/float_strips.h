// Products of a strip of float weights with activations, which stay float32.
#pragma once

#include "cpu/kernels/float_products.h"
#include "cpu/kernels/stored_tiles.h"

namespace xpu_llm {
namespace {

// Rows of tiles in a strip for many tokens, whose float inputs take long to read again.
constexpr int kFloatStripTiles = 4;
constexpr int kFloatPanelWidth = 96;
// A strip's weights for some inputs, which stay in the first-level cache for all tokens.
using FloatPanel = float[kFloatStripTiles][kFloatPanelWidth * kLanes];

// Memory that the next panel is made from.
struct RowsAhead {
  Matrix<const std::byte> rows;
  int count, bytes;

  void fetch(int first, int end) const {
    for (int r = first; r < end; ++r)
      for (int at = 0; at < bytes; at += 64) prefetch_far(rows.data, r * rows.stride + at);
  }
};

template <class T>
RowsAhead rows_ahead(Matrix<const T> rows, int count, int width) {
  constexpr int kSize = sizeof(T);
  return {
      {reinterpret_cast<const std::byte*>(rows.data), rows.stride * kSize}, count, width * kSize};
}

template <int Tokens, int Tiles>
XPU_LLM_NOINLINE void add_panel_products(const float* panel, int depth, Matrix<const float> x,
                                         Matrix<float> out) {
  Floats sums[Tokens][Tiles];
  each_cell<Tokens, Tiles>([&](int t, int r) { sums[t][r] = load(out.row(t) + r * kLanes); });
  for (int first = 0; first < depth; first += kLanes) {
    // The inputs of a wide layer outgrow the second-level cache.
    each_cell<Tokens, 1>([&](int t, int) XPU_LLM_INLINE_LAMBDA {
      prefetch_far(x.row(t) + first, kFloatPanelWidth * sizeof(float));
    });
    for (int i = first; i < smaller(depth, first + kLanes); ++i) {
      each_cell<Tokens, Tiles>([&](int t, int r) XPU_LLM_INLINE_LAMBDA {
        sums[t][r] = mul_add(splat(x.row(t)[i]), load(panel + (r * kFloatPanelWidth + i) * kLanes),
                             sums[t][r]);
      });
    }
  }
  each_cell<Tokens, Tiles>([&](int t, int r) { store(out.row(t) + r * kLanes, sums[t][r]); });
}

XPU_LLM_NOINLINE void add_panel_products(const FloatPanel& panel, int tiles, int depth,
                                         Matrix<const float> x, int tokens, Matrix<float> sums,
                                         RowsAhead ahead) {
  in_groups<kMostRows>(tokens, [&](int first, auto size) {
    constexpr int kTokens = size();
    ahead.fetch(ahead.count * first / tokens, ahead.count * (first + kTokens) / tokens);
    in_groups<kMostVectors>(tiles, [&](int r, auto rows) {
      add_panel_products<kTokens, rows()>(panel[r], depth, x.at(first, 0),
                                          sums.at(first, r * kLanes));
    });
  });
}

// sums[t] += (`tiles` rows of tiles) . x[t]. fill(r, column, depth, to) makes a row of the panel,
// from the memory that source(column, depth) gives.
template <class Fill, class Source>
void add_in_panels(Fill fill, Source source, int tiles, int width, Matrix<const float> x,
                   int tokens, Matrix<float> sums) {
  alignas(64) FloatPanel panel;
  for (int column = 0, depth; column < width; column += depth) {
    depth = smaller(kFloatPanelWidth, width - column);
    for (int r = 0; r < tiles; ++r) fill(r, column, depth, panel[r]);
    const int next = smaller(kFloatPanelWidth, width - column - depth);
    add_panel_products(panel, tiles, depth, x.at(0, column), tokens, sums,
                       next ? source(column + depth, next) : RowsAhead{});
  }
}

template <class T>
void add_float_products(Matrix<const T> rows, int count, int width, Matrix<const float> x,
                        int tokens, Matrix<float> sums) {
  const int tiles = ceil_div(count, kLanes);
  const auto count_of = [&](int r) { return smaller(kLanes, count - r * kLanes); };
  if (tokens > kFewVectors) {
    return add_in_panels(
        [&](int r, int column, int depth, float* to) {
          transpose_rows(rows.at(r * kLanes, column), count_of(r), depth, to);
        },
        [&](int column, int depth) { return rows_ahead(rows.at(0, column), count, depth); }, tiles,
        width, x, tokens, sums);
  }
  for (int r = 0; r < tiles; ++r) {
    alignas(64) float dots[kFewVectors][kLanes];
    with_count<kFewVectors>(tokens, [&](auto size) {
      dot_rows<size(), 1>(rows.at(r * kLanes, 0), count_of(r), width, x, {dots[0], kLanes},
                          [](const T* from) { prefetch(from, kWeightPrefetch); });
    });
    const Matrix<float> out = sums.at(0, r * kLanes);
    for (int t = 0; t < tokens; ++t) store(out.row(t), load(out.row(t)) + load(dots[t]));
  }
}

// For `columns` that each hold a weight of every row.
template <class T>
void add_transposed_products(Matrix<const T> columns, int count, int width, Matrix<const float> x,
                             int tokens, Matrix<float> sums) {
  add_in_panels(
      [&](int r, int column, int depth, float* to) {
        for (int i = 0; i < depth; ++i) {
          const T* from = columns.row(column + i) + r * kLanes;
          prefetch_far(from, count * sizeof(T));
          store(to + i * kLanes, load_up_to(from, count - r * kLanes));
        }
      },
      [](int, int) { return RowsAhead{}; }, ceil_div(count, kLanes), width, x, tokens, sums);
}

}  // namespace
}  // namespace xpu_llm
