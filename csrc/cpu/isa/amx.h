// AMX's eight tile registers, arranged for two groups of tokens by two rows of tiles:
//   0, 1 and 2, 3   the first and the second group's sums, a token in each row
//   4 and 5         their inputs
//   6, 7            the weights, with a word of each of 16 outputs in a row, as panels have them
#pragma once

#include <atomic>

#include "cpu/isa/x86.h"

namespace xpu_llm {
namespace {

constexpr int kAmxTokens = 16;

// GCC's intrinsics do not tell it that they read memory.
XPU_LLM_INLINE void finish_stores() { std::atomic_signal_fence(std::memory_order_seq_cst); }

// PyTorch's own kernels run on the same threads, and must find no shapes of ours.
class TileRegisters {
 public:
  TileRegisters() = default;
  TileRegisters(const TileRegisters&) = delete;
  ~TileRegisters() {
    if (loaded_.rows[0]) _tile_release();
  }

  // The two groups' tokens, and the bytes of a token's input in one product.
  void shape(int first_tokens, int second_tokens, int depth) {
    const int rows[] = {first_tokens, first_tokens,  second_tokens, second_tokens,
                        first_tokens, second_tokens, depth / 4,     depth / 4};
    Configuration wanted;
    for (int i = 0; i < 8; ++i) {
      wanted.rows[i] = static_cast<uint8_t>(rows[i]);
      wanted.row_bytes[i] = static_cast<uint16_t>(rows[i] == 0 ? 0 : i == 4 || i == 5 ? depth : 64);
    }
    if (std::memcmp(&wanted, &loaded_, sizeof wanted) == 0) return;
    loaded_ = wanted;
#ifdef __GNUC__
    // To GCC 12 the instruction reads eight bytes, and it would drop the other stores.
    __asm__ volatile("" : : "r"(&loaded_) : "memory");
#endif
    _tile_loadconfig(&loaded_);
  }

 private:
  struct alignas(64) Configuration {
    uint8_t palette = 1, start_row = 0, reserved[14] = {};
    uint16_t row_bytes[16] = {};
    uint8_t rows[16] = {};
  };
  static_assert(sizeof(Configuration) == 64);

  Configuration loaded_;
};

}  // namespace
}  // namespace xpu_llm
