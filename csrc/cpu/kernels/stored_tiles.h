// Reads quantized tiles, all 16 rows at once, with the decoders of tiles.h.
#pragma once

#include "cpu/kernels/common.h"

namespace xpu_llm {
namespace {

// How far ahead of the kernel the weights are prefetched, in bytes.
constexpr size_t kWeightPrefetch = 2048;

struct TileReader {
  const uint8_t* bytes;

  XPU_LLM_INLINE Codes word(int at) const { return load_codes(bytes + at); }
  XPU_LLM_INLINE Codes short_word(int at) const {
    return load_shorts(reinterpret_cast<const uint16_t*>(bytes + at));
  }
  XPU_LLM_INLINE Floats half(int at) const {
    return load(reinterpret_cast<const Half*>(bytes + at));
  }
  XPU_LLM_INLINE Floats single(int at) const {
    return load(reinterpret_cast<const float*>(bytes + at));
  }
  static XPU_LLM_INLINE Floats number(Codes words, int plus) {
    return to_floats(as_ints(words), plus);
  }
  static XPU_LLM_INLINE Floats with_bits(Codes words, int plus) { return as_floats(words, plus); }
  static XPU_LLM_INLINE Floats constant(float value) { return splat(value); }
  static XPU_LLM_INLINE Floats least(Floats a, Floats b) { return if_less(a, b, a, b); }
  static XPU_LLM_INLINE Codes gather(const uint32_t* table, Codes indices) {
    return words_at(table, indices);
  }
  static XPU_LLM_INLINE Octet<Codes> gather(const uint64_t* table, Codes indices) {
    Octet<Codes> found;
    words_at(table, indices, found.first, found.second);
    return found;
  }
  static XPU_LLM_INLINE Codes with_signs(Codes bytes, Codes signs, int bit, int zero) {
    return signed_bytes(bytes, signs, bit, zero);
  }
  template <class Levels>
  static XPU_LLM_INLINE Codes look_up(Codes indices, Levels) {
    return entries_at(Levels::kEntries, indices);
  }
};

// quad(q) is every row's codes for inputs 4q to 4q + 3.
template <class Tile>
struct StoredTile {
  BlockPlace<TileReader> at;

  XPU_LLM_INLINE Codes quad(int q) const {
    return Tile::template quad<TileReader>([&](int i) { return Tile::word(at, i); }, q);
  }
  XPU_LLM_INLINE Octet<Codes> octet(int o) const {
    if constexpr (Tile::kIsGrid) {
      return Tile::Levels::template octet<TileReader>([&](int i) { return Tile::word(at, i); }, o);
    } else {
      return {quad(2 * o), quad(2 * o + 1)};
    }
  }
  XPU_LLM_INLINE Floats scales(int part) const { return Tile::scale(at, part); }
  XPU_LLM_INLINE Floats minimums(int part) const { return Tile::minimum(at, part); }
};

// Rows of tiles, from some block on.
template <class Tile>
struct StoredTiles {
  // With its share of the header.
  static constexpr int kBytesForBlock = ceil_div(Tile::row_bytes(Tile::kSpan), Tile::kSpan);
  // Whether one look-up gives two quads.
  static constexpr bool kHasOctets = Tile::kIsGrid;

  const uint8_t* data;
  size_t row_bytes;
  size_t first_block = 0;

  StoredTiles from(size_t row, size_t block) const {
    return {data + row * row_bytes, row_bytes, first_block + block};
  }
  XPU_LLM_INLINE StoredTile<Tile> at(size_t row, size_t block) const {
    const uint8_t* tiles = data + row * row_bytes;
    block += first_block;
    return {{{tiles + Tile::header_at(block)},
             {tiles + Tile::block_at(block)},
             static_cast<unsigned>(block % Tile::kSpan)}};
  }
};

template <class Tile>
StoredTiles<Tile> tiles_of(const Segment& segment, size_t blocks) {
  return {static_cast<const uint8_t*>(segment.data), Tile::row_bytes(blocks)};
}

// Blocks in a panel, which must stay in the first-level cache while all tokens pass over it.
constexpr int kPanelBlocks = 16;

// Rows of tiles that are decoded once, for many tokens.
template <class DecodedTile>
struct Panel {
  static constexpr bool kHasOctets = false;
  const DecodedTile (*tiles)[kPanelBlocks];

  XPU_LLM_INLINE const DecodedTile& at(size_t row, size_t block) const { return tiles[row][block]; }
};

// A Xeon's core reads eight pages at once a third faster than one after another. As `line` goes
// through a window of eight pages, the result goes through the next, whose pages take turns.
XPU_LLM_INLINE uintptr_t interleaved_line(uintptr_t line) {
  constexpr uintptr_t kPage = 4096, kPages = 8, kTurn = 256, kWindow = kPage * kPages;
  const uintptr_t turn = line % kWindow / kTurn;
  return (line / kWindow + 1) * kWindow + turn % kPages * kPage + turn / kPages * kTurn +
         line % kTurn;
}

// Asks for memory a few lines at a time, so that it arrives while the arithmetic goes on.
template <bool Near>
struct Prefetcher {
  const void* base;
  size_t offset;
  int bytes_per_step;
  bool is_bound_by_memory = Near;

  XPU_LLM_INLINE void step() {
    if (interleaves_prefetches() && is_bound_by_memory) {
      const uintptr_t first = reinterpret_cast<uintptr_t>(base) + offset;
      for (uintptr_t line = (first + 63) / 64 * 64; line < first + bytes_per_step; line += 64) {
        prefetch_far(nullptr, interleaved_line(line));
        if (Near) prefetch(nullptr, line - kWeightPrefetch / 2);
      }
    } else {
      for (int i = 0; i < bytes_per_step; i += 64)
        Near ? prefetch(base, offset + i) : prefetch_far(base, offset + i);
    }
    offset += bytes_per_step;
  }
};

}  // namespace
}  // namespace xpu_llm
