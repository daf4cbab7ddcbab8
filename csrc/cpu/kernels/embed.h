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
        const auto* tile = static_cast<const uint8_t*>(table.data) +
                           row / kTileRows * ceil_div(width, kBlock) * Tile::kBytes;
        const int lane = static_cast<int>(row % kTileRows);
        for (int first = 0; first < width; first += kBlock, tile += Tile::kBytes) {
          const float scale =
              to_float(reinterpret_cast<const Half*>(tile + Tile::kCodeBytes)[lane]);
          for (int i = 0; i < smaller(kBlock, width - first); ++i)
            out[first + i] = scale * static_cast<float>(Tile::code(tile, lane, i) - Tile::kZero);
        }
      });
}

void run(const EmbedOp& op, const Step& step, Worker& worker) {
  worker.share(step.tokens, [&](int64_t token) {
    // Python has rejected bad ids; the clamp is for a thread that changes them meanwhile.
    const int64_t row = larger<int64_t>(0, smaller<int64_t>(step.ids[token], op.table.rows - 1));
    read_row(op.table, row, op.output.width, row_of(step, op.output, token));
  });
}

}  // namespace
}  // namespace xpu_llm
