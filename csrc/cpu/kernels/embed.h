#pragma once

#include "cpu/kernels/common.h"

namespace xpu_llm {
namespace {

template <class Tile>
void read_block(const uint8_t* tiles, int lane, uint32_t block, float* out) {
  if constexpr (Tile::kIsRotated) {
    const auto at = place_of<Tile>(tiles, lane, block);
    uint32_t quads[kBlock / 4];
    for (int q = 0; q < kBlock / 4; ++q)
      quads[q] = Tile::template quad<RowReader>([&](int i) { return Tile::word(at, i); }, q);
    unrotate<kBlock>(quads, Tile::kZero, Tile::scale(at, 0), 0, out);
  } else {
    for (int q = 0; q < kBlock / 4; ++q) decode_quad<Tile>(tiles, lane, block, q, out + 4 * q);
  }
}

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
        const int lane = static_cast<int>(row % kTileRows);
        for (int first = 0; first < width; first += kBlock) {
          float block[kBlock];
          read_block<Tile>(tiles, lane, first / kBlock, block);
          std::memcpy(out + first, block, smaller(kBlock, width - first) * sizeof(float));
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
