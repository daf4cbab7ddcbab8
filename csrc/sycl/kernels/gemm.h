// The linear op on the XMX units. Packed weights are decoded in registers, a row in each lane.
//
// For few tokens, a work-group's sub-groups split the blocks of the same rows, so each weight is
// read once. For a prompt they take other rows instead. The launcher chooses, through GemmShape.
#pragma once

#include "sycl/kernels/gate.h"
#include "sycl/kernels/gemm_weights.h"

namespace xpu_llm {

template <class Weight, int Lanes>
class GemmBody {
 public:
  using Arguments = Gemm<GemmBody, Lanes>;

  static void run(const Arguments& args, Item item) {
    Local& local = item.local<Local>();
    const GemmShape& shape = args.shape;
    const int index = item.group % shape.token_tiles, size = kGemmTokens << shape.token_bits;
    ExpertTile tile{0, index * size, smaller(size, shape.tokens - index * size)};
    if (args.tiles) tile = args.tiles[index];
    if (tile.rows == 0) return;
    const GemmBody body(args, item, local, tile);
    Sums sums = {};
    body.multiply(sums);
    body.write(sums);
  }

 private:
  using Operands = WeightOperands<Weight, Lanes>;
  static constexpr int kSubGroups = Gemm<>::kItems / Lanes;
  static constexpr int kFragments = kGemmTokens / kDpasRows;
  using Sums = Simd<float, kDpasRows>[kFragments][kGemmColumns];

  struct Local {
    Simd<float, kGemmColumns> sums[kSubGroups][kDpasRows][Lanes];
  };

  XPU_LLM_INLINE GemmBody(const Arguments& args, const Item& item, Local& local, ExpertTile tile)
      : args_(args), shape_(args.shape), item_(item), local_(local), tile_(tile) {
    const int group = item.group / shape_.token_tiles;
    const int part_bits = shape_.split_bits + shape_.gated;
    segment_ = (group >= shape_.second.first_group) + (group >= shape_.third.first_group);
    first_token_ = (item.sub_index >> part_bits & ((1 << shape_.token_bits) - 1)) * kGemmTokens;
    const int first_group = field(segment_, &GemmSegmentShape::first_group);
    const int index = (group - first_group) * kSubGroups + item.sub_index;
    first_row_ = (index >> (part_bits + shape_.token_bits)) * kGemmColumns * Lanes;
    rows_ = field(segment_, &GemmSegmentShape::rows);
  }

  template <class T>
  static XPU_LLM_INLINE T pick(int segment, T first, T second, T third) {
    return segment == 0 ? first : segment == 1 ? second : third;
  }
  template <class T>
  XPU_LLM_INLINE T field(int segment, T GemmSegmentShape::* member) const {
    return pick(segment, shape_.first.*member, shape_.second.*member, shape_.third.*member);
  }
  XPU_LLM_INLINE int staged_row(int segment, int token) const {
    return field(segment, &GemmSegmentShape::plane) * shape_.plane_rows + tile_.first_row + token;
  }

  XPU_LLM_INLINE void multiply(Sums& sums) const {
    if (first_row_ >= rows_ || first_token_ >= tile_.rows) return;
    const int segment = segment_ + (item_.sub_index >> shape_.split_bits & shape_.gated);
    const uint8_t* weight = pick(segment, args_.weight0, args_.weight1, args_.weight2) +
                            row_offset(tile_.expert, shape_.expert_stride);
    const Operands weights(item_, weight, first_row_, rows_, shape_.width);
    const uint32_t blocks = ceil_div(shape_.width, kBlock), splits = 1 << shape_.split_bits;
    // Rows past the last token hold anything, and their sums are never used.
    const int last = (tile_.rows - 1) / kDpasRows * kDpasRows;
    const StagedBlock* inputs[kFragments];
    XPU_LLM_UNROLL
    for (int f = 0; f < kFragments; ++f) {
      const int row = staged_row(segment, smaller(first_token_ + f * kDpasRows, last));
      inputs[f] = args_.staged + row_offset(row / kDpasRows, blocks);
    }
    XPU_LLM_NO_UNROLL
    for (uint32_t b = item_.sub_index & (splits - 1); b < blocks; b += splits) {
      const auto block = weights.read(b);
      XPU_LLM_UNROLL
      for (int f = 0; f < kFragments; ++f) block.add(item_, inputs[f][b], sums[f]);
    }
  }

  using Columns = Simd<float, kGemmColumns>;

  XPU_LLM_INLINE int row_of(int column) const { return first_row_ + column * Lanes + item_.lane; }

  XPU_LLM_INLINE Columns biases(int segment) const {
    const uint8_t* bias = pick(segment, args_.bias0, args_.bias1, args_.bias2);
    Columns out = 0;
    if (!bias) return out;
    with_floats(bias, field(segment, &GemmSegmentShape::bias_dtype), [&](const auto* floats) {
      XPU_LLM_UNROLL
      for (int c = 0; c < kGemmColumns; ++c)
        out[c] = widen(floats[tile_.expert * rows_ + smaller(row_of(c), rows_ - 1)]);
    });
    return out;
  }

  // One token's products with the gate, or else the only segment, or with the up segment.
  XPU_LLM_INLINE Columns total(int token, int up) const {
    const int splits = 1 << shape_.split_bits;
    const int first = (item_.sub_index & -(splits << shape_.gated)) + up * splits;
    Columns sum = 0;
    XPU_LLM_NO_UNROLL
    for (int i = first; i < first + splits; ++i)
      sum += local_.sums[i][token % kDpasRows][item_.lane];
    return sum * args_.row_scales[staged_row(segment_ + up, token)];
  }

  XPU_LLM_INLINE void write_token(int token, Columns bias, Columns up_bias) const {
    const int row = tile_.first_row + token;
    float* out = args_.output + field(segment_, &GemmSegmentShape::first_column) +
                 row_offset(args_.tiles ? args_.choice_of_row[row] : row, shape_.output_width);
    Columns y = total(token, 0) + bias, before = 0;
    if (shape_.activation != Activation::none) {
      XPU_LLM_NO_UNROLL
      for (int c = 0; c < kGemmColumns; ++c)
        y = Columns{y[1], y[2], y[3], activate(shape_.activation, y[0])};
    }
    if (shape_.gated) y *= total(token, 1) + up_bias;
    y *= shape_.scale;
    if (shape_.combine != Combine::store) {
      XPU_LLM_UNROLL
      for (int c = 0; c < kGemmColumns; ++c)
        if (row_of(c) < rows_) before[c] = out[row_of(c)];
      y = shape_.combine == Combine::add ? before + y : before * y;
    }
    XPU_LLM_UNROLL
    for (int c = 0; c < kGemmColumns; ++c)
      if (row_of(c) < rows_) out[row_of(c)] = y[c];
  }

  // The sums go through local memory, 8 tokens at a time. There the splits and the gate's halves
  // meet, and the loop over tokens needs no unrolling.
  XPU_LLM_INLINE void write(Sums& sums) const {
    const int parts = 1 << (shape_.split_bits + shape_.gated);
    const Columns bias = biases(segment_), up_bias = biases(segment_ + shape_.gated);
    XPU_LLM_NO_UNROLL
    for (int done = 0; done < smaller(tile_.rows, kGemmTokens); done += kDpasRows) {
      item_.barrier();
      XPU_LLM_UNROLL
      for (int f = 0; f < kFragments; ++f) {
        if (done != f * kDpasRows) continue;
        XPU_LLM_UNROLL
        for (int m = 0; m < kDpasRows; ++m)
          local_.sums[item_.sub_index][m][item_.lane] =
              Columns{sums[f][0][m], sums[f][1][m], sums[f][2][m], sums[f][3][m]};
      }
      item_.barrier();
      const int first = first_token_ + done, end = smaller(first + kDpasRows, tile_.rows);
      XPU_LLM_NO_UNROLL
      for (int token = first + (item_.sub_index & (parts - 1)); token < end; token += parts)
        write_token(token, bias, up_bias);
    }
  }

  const Arguments& args_;
  const GemmShape& shape_;
  const Item& item_;
  Local& local_;
  const ExpertTile tile_;
  int segment_;
  int first_token_;  // in the tile
  int first_row_;
  int rows_;
};

}  // namespace xpu_llm
