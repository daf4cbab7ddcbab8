#pragma once

#include "cpu/kernels/common.h"

namespace xpu_llm {
namespace {

void read_row(const Segment& table, int64_t row, int width, float* out) {
  with_format(
      table.format,
      [&](auto tag) {
        const auto* from = static_cast<const typename decltype(tag)::Type*>(table.data);
        for (int i = 0; i < width; ++i) out[i] = to_float(from[row * width + i]);
      },
      [&](auto tag) {
        using Tile = typename decltype(tag)::Type;
        const uint8_t* tiles = static_cast<const uint8_t*>(table.data) +
                               row / kTileRows * Tile::row_bytes(int64_t{ceil_div(width, kBlock)});
        for (int first = 0; first < width; first += 4) {
          float four[4];
          decode_quad<Tile>(tiles, static_cast<int>(row % kTileRows), first / kBlock,
                            first % kBlock / 4, four);
          for (int i = 0; i < smaller(4, width - first); ++i) out[first + i] = four[i];
        }
      });
}

void run(const EmbedOp& op, const Step& step, Worker& worker) {
  worker.share(step.tokens, [&](int64_t token) {
    // Python has rejected bad ids; the clamp is for a thread that changes them meanwhile.
    const int64_t row = larger<int64_t>(0, smaller<int64_t>(step.ids[token], op.table.rows - 1));
    float* out = row_of(step, op.output, token);
    read_row(op.table, row, op.output.width, out);
    if (op.table.column_scale) {
      for (int i = 0; i < op.output.width; ++i) out[i] *= op.table.column_scale[i];
    }
  });
}

}  // namespace
}  // namespace xpu_llm
