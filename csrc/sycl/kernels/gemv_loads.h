// How a sub-group prefetches and reads its 16 rows of weights.
#pragma once

#include "sycl/kernels/common.h"
#include "sycl/kernels/table_lookup.h"

namespace xpu_llm {

// How a row of weights lies in memory. Tiles need only the width.
struct RowShape {
  int width;
  int stride;
  bool aligned;

  XPU_LLM_INLINE uint32_t last_block() const { return static_cast<uint32_t>(width - 1) / kBlock; }
};

constexpr int kCacheLine = 64;

// Brings the line of each lane's aligned word into the last-level cache, and holds no register.
XPU_LLM_INLINE void prefetch_line(const void* word) {
  sycl::address_space_cast<sycl::access::address_space::global_space, sycl::access::decorated::yes>(
      static_cast<const uint32_t*>(word))
      .prefetch(1);
}

// Blocks `first` to `first + Blocks` of a row of tiles, or as many as it has, and their header.
template <class Tile, int Blocks>
XPU_LLM_INLINE void prefetch_tiles(const Item& item, const uint8_t* row, uint32_t first,
                                   RowShape shape) {
  constexpr int kLines = ceil_div(Tile::row_bytes(Blocks), kCacheLine) + 1;
  const uint32_t begin = Tile::row_bytes(first);
  const uint32_t last_word = Tile::row_bytes(smaller(first + Blocks, shape.last_block() + 1)) - 4;
  XPU_LLM_UNROLL
  for (int line = 0; line < kLines; line += kSubGroup)
    prefetch_line(row + smaller(begin + (line + item.lane) * kCacheLine, last_word));
}

// Reads each lane's row of a tile with block loads. All lanes call it together.
struct SubGroupReader : LaneReader {
  XPU_LLM_INLINE SubGroupReader(const Item& item, const uint8_t* bytes)
      : LaneReader(bytes, item.lane), sub(item.sub) {}

  // Element is the type of `out`, or of its elements.
  template <class Element, class Out>
  XPU_LLM_INLINE void read(int at, Out& out) const {
    namespace syclex = sycl::ext::oneapi::experimental;
    const syclex::properties block_read{syclex::data_placement_striped, syclex::contiguous_memory,
                                        syclex::full_group, syclex::alignment<16>};
    const auto global = sycl::address_space_cast<sycl::access::address_space::global_space,
                                                 sycl::access::decorated::yes>(
        reinterpret_cast<const Element*>(bytes + at));
    syclex::group_load(sub, global.get_decorated(), out, block_read);
  }
  XPU_LLM_INLINE uint32_t word(int at) const {
    uint32_t bits = 0;
    read<uint32_t>(at, bits);
    return bits;
  }
  XPU_LLM_INLINE uint32_t short_word(int at) const {
    uint16_t bits = 0;
    read<uint16_t>(at, bits);
    return bits;
  }
  XPU_LLM_INLINE float half(int at) const { return half_to_float(short_word(at)); }
  XPU_LLM_INLINE float single(int at) const { return from_bits(word(at)); }

  sycl::sub_group sub;
};

// One block of a row of tiles.
template <class Tile>
struct StoredTile {
  using Words = Pack<uint32_t, Tile::kWords>;

  XPU_LLM_INLINE StoredTile(const Item& item, const uint8_t* row, uint32_t block)
      : StoredTile(item, row, block, 0, block) {}

  // Block `first + i` of a step, or the codes of block `last` if the row ends before it.
  XPU_LLM_INLINE StoredTile(const Item& item, const uint8_t* row, uint32_t first, uint32_t i,
                            uint32_t last)
      : at{{item, row + Tile::header_at(first)},
           {item, row + (Tile::block_at(first) + smaller(i, last - first) * Tile::kBlockBytes)},
           (first + i) % Tile::kSpan} {}

  XPU_LLM_INLINE Words read_words() const {
    constexpr int kTogether = Tile::kCodeWords == 8 ? 8 : Tile::kCodeWords < 4 ? 2 : 4;
    sycl::vec<uint32_t, kTogether> together;
    at.block.template read<uint32_t>(0, together);
    Words words;
    XPU_LLM_UNROLL
    for (int i = 0; i < Tile::kWords; ++i)
      words.at[i] = i < kTogether ? together[i % kTogether] : Tile::word(at, i);
    return words;
  }
  static XPU_LLM_INLINE void unpack(const Words& words, uint32_t (&quads)[kBlock / 4]) {
    unpack_block<Tile>(words, quads);
  }
  XPU_LLM_INLINE float scale(int part) const { return Tile::scale(at, part); }
  XPU_LLM_INLINE float minimum(int part) const { return Tile::minimum(at, part); }

  BlockPlace<SubGroupReader> at;
};

}  // namespace xpu_llm
