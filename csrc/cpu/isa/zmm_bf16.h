// AVX-512 BF16. A lane's word is a pair of bfloat16, the earlier one in its low half.
#pragma once

#include "cpu/isa/zmm.h"

namespace xpu_llm {
namespace {

// The 32 values of a and then b, rounded to nearest even.
XPU_LLM_INLINE Codes rounded_to_bf16(Floats a, Floats b) {
  return {__builtin_bit_cast(__m512i, _mm512_cvtne2ps_pbh(b.all, a.all))};
}

// The same, with each lane of a beside that lane of b.
XPU_LLM_INLINE Codes paired_as_bf16(Floats a, Floats b) {
  alignas(64) static constexpr uint16_t kOrder[] = {0,  16, 1,  17, 2,  18, 3,  19, 4,  20, 5,
                                                    21, 6,  22, 7,  23, 8,  24, 9,  25, 10, 26,
                                                    11, 27, 12, 28, 13, 29, 14, 30, 15, 31};
  return {_mm512_permutexvar_epi16(_mm512_loadu_si512(kOrder), rounded_to_bf16(a, b).all)};
}

XPU_LLM_INLINE void store(Bf16* to, Codes pairs) { _mm512_storeu_si512(to, pairs.all); }

// Adds to each lane the dot product of its pair with the same two activations.
XPU_LLM_INLINE void add_pair_products(Floats& sums, Codes pairs, const Bf16* two) {
  sums.all = _mm512_dpbf16_ps(sums.all, __builtin_bit_cast(__m512bh, pairs.all),
                              __builtin_bit_cast(__m512bh, _mm512_set1_epi32(load_32(two))));
}

}  // namespace
}  // namespace xpu_llm
