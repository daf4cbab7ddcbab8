// Embedding lookups, and the dequantization that feeds oneDNN. A work-item decodes one row's block,
// and a sub-group's lanes take neighbouring rows, so that it reads a tile as it lies in memory.
#pragma once

#include "sycl/kernels/table_lookup.h"

namespace xpu_llm {

template <class Weight>
struct DecodeRowsBody {
  static constexpr int kRun = 8;

  // Elements `first` to `first + kRun` of a row.
  static XPU_LLM_INLINE Pack<float, kRun> read(const uint8_t* table, int row, int first,
                                               int width) {
    if constexpr (kIsTile<Weight>) {
      Pack<float, kRun> out;
      const uint32_t column = first;
      const uint8_t* tiles = row_start<Weight>(table, row, width);
      if constexpr (Weight::kIsRotated) {
        const auto at = place_of<Weight, LaneReader>(tiles, row % kTileRows, column / kBlock);
        Pack<uint32_t, Weight::kWords> words;
        XPU_LLM_UNROLL
        for (int i = 0; i < Weight::kWords; ++i) words.at[i] = Weight::word(at, i);
        uint32_t quads[kBlock / 4];
        unpack_block<Weight>(words, quads);
        unrotate<kRun>(quads, Weight::kZero, Weight::scale(at, 0), column % kBlock / kRun, out.at);
      } else {
        XPU_LLM_UNROLL
        for (int i = 0; i < kRun / 4; ++i)
          decode_quad<Weight, LaneReader>(tiles, row % kTileRows, column / kBlock,
                                          column % kBlock / kRun * 2 + i, out.at + 4 * i);
      }
      return out;
    } else {
      return load_unaligned<kRun>(row_start<Weight>(table, row, width) + first, width - first);
    }
  }

  static void run(const DecodeRows<DecodeRowsBody>& args, Item item) {
    const DecodeRowsShape& shape = args.shape;
    const int blocks = ceil_div(shape.width, kBlock);
    const int piece = item.group * (args.kItems / kSubGroup) + item.sub_index;
    const int row = piece / blocks * kSubGroup + item.lane, block = piece % blocks;
    if (row >= shape.rows) return;

    const int64_t id = args.ids ? args.ids[row] : row;
    const int source =
        static_cast<int>(larger<int64_t>(0, smaller<int64_t>(id, shape.table_rows - 1)));
    if (source != id) {
      args.bad_id[1] = id;
      args.bad_id[0] = 1;
    }
    // Until the host sees the flag, a clamped row must not pass for a right one.
    const float validity = source == id ? 1.0f : NAN;

    with_floats(args.output, shape.output_dtype, [&](auto* output) {
      using T = std::remove_pointer_t<decltype(output)>;
      output += row_offset(row, shape.width);
      const int end = smaller(shape.width, (block + 1) * kBlock);
      XPU_LLM_NO_UNROLL
      for (int first = block * kBlock; first < end; first += kRun) {
        Pack<float, kRun> values = read(args.table, source, first, shape.width);
        if (args.column_scale) {
          XPU_LLM_UNROLL
          for (int i = 0; i < kRun; ++i)
            values.at[i] *= args.column_scale[smaller(first + i, end - 1)];
        }
        Pack<T, kRun> out;
        XPU_LLM_UNROLL
        for (int i = 0; i < kRun; ++i) narrow(out.at[i], values.at[i] * validity);
        if (shape.width % kRun == 0) {
          using Words = sycl::vec<uint32_t, 4>;
          const auto words = sycl::bit_cast<Pack<Words, sizeof out / sizeof(Words)>>(out);
          XPU_LLM_UNROLL
          for (size_t i = 0; i < sizeof out / sizeof(Words); ++i)
            reinterpret_cast<Words*>(output + first)[i] = words.at[i];
          continue;
        }
        XPU_LLM_UNROLL
        for (int i = 0; i < kRun; ++i)
          if (first + i < end) output[first + i] = out.at[i];
      }
    });
  }
};

}  // namespace xpu_llm
