#include "cpu/isa/ymm.h"

namespace xpu_llm {
namespace {

constexpr int kTokensAtOnce = 5;
constexpr int kTilesAtOnce = 1;
constexpr bool prefetches_for_one_token() { return true; }
constexpr bool interleaves_prefetches() { return false; }
constexpr int kByteZeroLeft = 128;

using NibbleSums = Ints;

XPU_LLM_INLINE void add_byte_products(Ints& sums, Codes codes, const int8_t* four) {
  const __m256i x = _mm256_set1_epi32(load_32(four));
  sums.low = _mm256_dpbusd_avx_epi32(sums.low, codes.low, x);
  sums.high = _mm256_dpbusd_avx_epi32(sums.high, codes.high, x);
}

XPU_LLM_INLINE void add_small_products(Ints& sums, Codes codes, const int8_t* four) {
  add_byte_products(sums, codes, four);
}

XPU_LLM_INLINE void add_nibble_products(NibbleSums& sums, Codes codes, const int8_t* four) {
  add_byte_products(sums, codes, four);
}

XPU_LLM_INLINE Ints times_step(NibbleSums sums, Codes steps, int byte) {
  return shorts_times_steps(sums, steps, byte, 128);
}

}  // namespace
}  // namespace xpu_llm

#define XPU_LLM_ENTRY avx_vnni_entries
#include "cpu/kernels/run.h"
