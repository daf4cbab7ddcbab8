#include "cpu/entry.h"
#include "cpu/isa/zmm.h"

namespace xpu_llm {
namespace {

constexpr int kTokensAtOnce = 6;
constexpr int kTilesAtOnce = 2;
// It costs a tenth on Zen 4, and gains as much on Zen 5.
bool prefetches_for_one_token() { return !kIsZen4; }
bool interleaves_prefetches() { return kIsIntel; }
constexpr int kByteZeroLeft = 128;

using NibbleSums = Ints;

XPU_LLM_INLINE void add_byte_products(Ints& sums, Codes codes, const int8_t* four) {
  sums.all = _mm512_dpbusd_epi32(sums.all, codes.all, _mm512_set1_epi32(load_32(four)));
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

#ifdef XPU_LLM_EXTENSIONS
#define XPU_LLM_WITH_EXTENSIONS
#include "cpu/isa/amx.h"
#include "cpu/isa/zmm_bf16.h"
#endif

#define XPU_LLM_ENTRY avx512_vnni_entries
#include "cpu/kernels/run.h"
