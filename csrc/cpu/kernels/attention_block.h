// Attention of a block of query rows to one KV head, a tile of keys at a time, with a running
// softmax. A row is one token's query head, so all the heads of a group share each read of a key.
#pragma once

#include "cpu/kernels/activations.h"
#include "cpu/kernels/float_products.h"

namespace xpu_llm {
namespace {

constexpr int kKeyTile = 64;
// Up to this many rows read the cache in place. More rows share a tile converted to floats.
constexpr int kDirectRows = 2 * kFewVectors;

// A run of keys that lie together in one page.
struct KeyTile {
  int first;
  int count;
  bool is_scaled;
  int64_t horizon = INT64_MAX;            // queries at this position and later do not see the tile
  alignas(64) float positions[kKeyTile];  // for ALiBi
  alignas(64) float key_scales[kKeyTile];
  alignas(64) float value_scales[kKeyTile];
};

// A query row's view of the keys, and its softmax so far.
struct RowState {
  const uint8_t* mask;  // null unless the mask differs from query to query
  int begin;
  int end;
  int position;
  float slope = 0;
  float shift = 0;  // what the keys' center adds to each score
  // Finite, so that a row that has seen no key yet makes no NaN.
  float largest = -3e38f;
  float total = 0;
};

class AttentionBlock {
 public:
  static size_t bytes(int rows, int dim) {
    const size_t padded = round_up(dim, kLanes);
    return 2 * (rows + kKeyTile) * padded * sizeof(float) + rows * sizeof(RowState);
  }

  // Of a value's `dim` channels, only the first `value_dim` count.
  AttentionBlock(std::byte* memory, int rows, int dim, int value_dim, float softcap)
      : softcap_(softcap),
        rows_(rows),
        dim_(dim),
        padded_(round_up(dim, kLanes)),
        value_padded_(round_up(value_dim, kLanes)),
        queries_{reinterpret_cast<float*>(memory), padded_},
        outputs_(queries_.at(rows, 0)),
        key_panel_(outputs_.row(rows)),
        value_panel_(key_panel_ + kKeyTile * padded_),
        states_(reinterpret_cast<RowState*>(value_panel_ + kKeyTile * padded_)) {}

  void set_row(int row, const float* query, float scale, const float* spreads,
               const RowState& state) {
    for (int i = 0; i < padded_; i += kLanes) {
      const Floats scaled = load_up_to(query + i, dim_ - i) * splat(scale);
      store(queries_.row(row) + i, spreads ? scaled * load_up_to(spreads + i, dim_ - i) : scaled);
      store(outputs_.row(row) + i, splat(0));
    }
    states_[row] = state;
  }

  template <class T>
  void add(const KeyTile& tile, Matrix<const T> keys, Matrix<const T> values) {
    if (rows_ <= kDirectRows && dim_ == padded_) return add_in_place(tile, keys, values);
    for (int key = 0; key < tile.count; key += kLanes)
      transpose_rows(keys.at(key, 0), smaller(kLanes, tile.count - key), dim_,
                     key_panel_ + key * padded_);
    for (int key = 0; key < tile.count; ++key)
      for (int i = 0; i < value_padded_; i += kLanes)
        store(value_panel_ + i * kKeyTile + key * kLanes,
              load_up_to(values.row(key) + i, dim_ - i));
    add_panels(tile);
  }

  // Not yet divided by state(row).total.
  const float* output(int row) const { return outputs_.row(row); }
  const RowState& state(int row) const { return states_[row]; }
  bool any_row_sees(const KeyTile& tile) const {
    for (int row = 0; row < rows_; ++row)
      if (states_[row].position < tile.horizon) return true;
    return false;
  }

 private:
  template <class T>
  void add_in_place(const KeyTile& tile, Matrix<const T> keys, Matrix<const T> values) {
    // Reading the keys fetches their values, and reading those fetches the next keys, which keeps
    // memory busy all the time.
    const size_t to_values =
        reinterpret_cast<uintptr_t>(values.data) - reinterpret_cast<uintptr_t>(keys.data);
    const size_t to_next_keys = kKeyTile * keys.stride * sizeof(T) - to_values;
    const auto fetch_value = [=](const T* key) { prefetch_far(key, to_values); };
    const auto fetch_key = [=](const T* value) { prefetch_far(value, to_next_keys); };
    in_groups<kFewVectors>(rows_, [&](int row, auto size) {
      constexpr int kRows = size();
      alignas(64) float weights[kRows][kKeyTile];
      const Matrix<float> scores{weights[0], kKeyTile};
      constexpr int kKeys = kAccumulators >= 4 * kRows ? 4 : kAccumulators >= 2 * kRows ? 2 : 1;
      for (int key = 0; key < tile.count; key += kLanes)
        dot_rows<kRows, kKeys>(keys.at(key, 0), smaller(kLanes, tile.count - key), dim_,
                               queries_.at(row, 0), scores.at(0, key), fetch_value);
      for (int r = 0; r < kRows; ++r) weigh(tile, row + r, weights[r], tile.count);
      in_groups<larger(1, smaller(4, kAccumulators / kRows))>(
          value_padded_ / kLanes, [&](int vector, auto vectors) {
            multiply<kRows, vectors(), true>(scores, values.at(0, vector * kLanes), tile.count,
                                             outputs_.at(row, vector * kLanes), kLanes, fetch_key);
          });
    });
  }

  XPU_LLM_NOINLINE void add_panels(const KeyTile& tile) {
    in_groups<kMostRows>(rows_, [&](int row, auto size) {
      constexpr int kRows = size();
      const int count = smaller(tile.count, states_[row + kRows - 1].end - tile.first);
      if (count <= 0 || states_[row].begin >= tile.first + tile.count) return;
      alignas(64) float weights[kRows][kKeyTile];
      const Matrix<float> scores{weights[0], kKeyTile};
      in_groups<kMostVectors>(ceil_div(count, kLanes), [&](int first, auto vectors) {
        const int key = first * kLanes;
        multiply<kRows, vectors(), false, float>(queries_.at(row, 0),
                                                 {key_panel_ + key * padded_, kLanes}, dim_,
                                                 scores.at(0, key), kLanes * padded_);
      });
      for (int r = 0; r < kRows; ++r) weigh(tile, row + r, weights[r], count);
      in_groups<kMostVectors>(value_padded_ / kLanes, [&](int first, auto vectors) {
        const int i = first * kLanes;
        multiply<kRows, vectors(), true, float>(scores, {value_panel_ + i * kKeyTile, kLanes},
                                                count, outputs_.at(row, i), kLanes * kKeyTile);
      });
    });
  }

  void bend(const KeyTile& tile, const RowState& state, float* scores, int padded) const {
    const Floats own = splat(static_cast<float>(state.position));
    for (int i = 0; i < padded; i += kLanes) {
      Floats score = load(scores + i) + splat(state.shift);
      if (softcap_ != 0) score = tanh_of(score * splat(1 / softcap_)) * splat(softcap_);
      if (state.slope != 0)
        score = mul_add(load(tile.positions + i) - own, splat(state.slope), score);
      store(scores + i, score);
    }
  }

  // Turns a row's scores for the tile's first `count` keys into the weights of their values.
  XPU_LLM_NOINLINE void weigh(const KeyTile& tile, int row, float* scores, int count) {
    RowState& state = states_[row];
    const int padded = round_up(count, kLanes);
    if (tile.is_scaled) {
      for (int i = 0; i < padded; i += kLanes)
        store(scores + i, load(scores + i) * load(tile.key_scales + i));
    }
    if (softcap_ != 0 || state.shift != 0 || state.slope != 0) bend(tile, state, scores, padded);
    if (state.position >= tile.horizon) count = 0;
    for (int i = 0; i < smaller(padded, state.begin - tile.first); ++i) scores[i] = -INFINITY;
    for (int i = larger(0, smaller(count, state.end - tile.first)); i < padded; ++i)
      scores[i] = -INFINITY;
    if (state.mask) {
      for (int i = 0; i < count; ++i)
        scores[i] = state.mask[tile.first + i] ? scores[i] : -INFINITY;
    }

    Floats highest = splat(state.largest);
    for (int i = 0; i < padded; i += kLanes) highest = maximum(load(scores + i), highest);
    const float largest = max_lane(highest);
    if (largest > state.largest) {
      const Floats shrink = exp_of_negative(splat(state.largest - largest));
      float* output = outputs_.row(row);
      for (int i = 0; i < padded_; i += kLanes) store(output + i, load(output + i) * shrink);
      state.total *= max_lane(shrink);
      state.largest = largest;
    }
    Floats total = splat(0);
    for (int i = 0; i < padded; i += kLanes) {
      const Floats weight = exp_of_negative(load(scores + i) - splat(largest));
      total = total + weight;
      store(scores + i, tile.is_scaled ? weight * load(tile.value_scales + i) : weight);
    }
    state.total += sum_lanes(total);
  }

  const float softcap_;
  const int rows_;
  const int dim_;
  const int padded_;
  const int value_padded_;
  const Matrix<float> queries_;
  const Matrix<float> outputs_;
  float* const key_panel_;
  float* const value_panel_;
  RowState* const states_;
};

}  // namespace
}  // namespace xpu_llm
