// The XMX units' matrix instruction, as cl_intel_subgroup_matrix_multiply_accumulate defines it.
// Sub-groups have 8 lanes on Alchemist, and 16 on later cards. The wrong form may build and give
// zeros. XPU_LLM_EMULATE_DPAS swaps the instruction for plain arithmetic, which any device runs.
#pragma once

#include "sycl/kernels/common.h"
#include "sycl/xmx_arguments.h"

// The host pass warns of how wide vectors are passed, though it calls none of this.
#pragma clang diagnostic ignored "-Wpsabi"

namespace xpu_llm {
template <class T, int N>
using Simd = T __attribute__((ext_vector_type(N)));
}

#ifndef XPU_LLM_EMULATE_DPAS
// The driver supplies these by their OpenCL names, which needs no SPIR-V extension.
#define XPU_LLM_DPAS(name, Share)                                                            \
  SYCL_EXTERNAL xpu_llm::Simd<float, 8> name(xpu_llm::Simd<Share, 8>, xpu_llm::Simd<int, 8>, \
                                             xpu_llm::Simd<float, 8>);
XPU_LLM_DPAS(intel_sub_group_f16_f16_matrix_mad_k16, int)
XPU_LLM_DPAS(intel_sub_group_f16_f16_matrix_mad_k16, short)
XPU_LLM_DPAS(intel_sub_group_bf16_bf16_matrix_mad_k16, int)
XPU_LLM_DPAS(intel_sub_group_bf16_bf16_matrix_mad_k16, short)
#undef XPU_LLM_DPAS
#endif

namespace xpu_llm {

XPU_LLM_INLINE int pair_of(uint16_t low, uint16_t high) {
  return __builtin_bit_cast(int, (Simd<uint16_t, 2>{low, high}));
}

XPU_LLM_INLINE Simd<int, 8> joined(Simd<int, 4> low, Simd<int, 4> high) {
  return __builtin_shufflevector(low, high, 0, 1, 2, 3, 4, 5, 6, 7);
}

// Operand is Half or Bf16.
template <class Operand>
XPU_LLM_INLINE uint16_t rounded_to(float value) {
  Operand out;
  narrow(out, value);
  return out.bits;
}

// In fewer instructions, but a NaN may be lost.
template <class Operand>
XPU_LLM_INLINE uint16_t number_rounded_to(float value) {
  if constexpr (std::is_same_v<Operand, Half>) return rounded_to<Half>(value);
  return __builtin_bit_cast(Simd<uint16_t, 2>, bits_of(value) + 0x8000)[1];
}

// N values for each lane, of which lane l gets those at l, l + lanes, and so on. All lanes call
// this together, with the same address.
template <class T, int N>
XPU_LLM_INLINE sycl::vec<T, N> block_read(const sycl::sub_group& sub, const void* from) {
  namespace syclex = sycl::ext::oneapi::experimental;
  const syclex::properties how{syclex::data_placement_striped, syclex::contiguous_memory,
                               syclex::full_group, syclex::alignment<16>};
  const auto global =
      sycl::address_space_cast<sycl::access::address_space::global_space,
                               sycl::access::decorated::yes>(static_cast<const T*>(from));
  sycl::vec<T, N> out;
  syclex::group_load(sub, global.get_decorated(), out, how);
  return out;
}

// C += A B, where A is 8 by 16, and B is 16 by Lanes.
template <int Lanes, class Operand>
struct Dpas {
  static constexpr int kShare = kDpasDepth / Lanes;
  using Share = std::conditional_t<Lanes == 16, short, int>;
  // Element m of lane l is row m's kShare values from l * kShare on, the first in the low bits.
  using A = Simd<Share, kDpasRows>;
  // Lane n has column n, in pairs.
  using B = Simd<int, kDpasDepth / 2>;
  // Lane n has column n.
  using C = Simd<float, kDpasRows>;

  // value_at(i) is the i-th of this lane's values of one row.
  template <class ValueAt>
  static XPU_LLM_INLINE Share share_of(ValueAt value_at) {
    if constexpr (kShare == 1) {
      return static_cast<short>(value_at(0));
    } else {
      return pair_of(value_at(0), value_at(1));
    }
  }

  // From a row-major matrix of 8 by 16.
  static XPU_LLM_INLINE A read_a(const sycl::sub_group& sub, const void* from) {
    return __builtin_bit_cast(A, block_read<std::make_unsigned_t<Share>, kDpasRows>(sub, from));
  }

  // All lanes call this together.
  static XPU_LLM_INLINE C multiply([[maybe_unused]] const sycl::sub_group& sub,
                                   [[maybe_unused]] A a, [[maybe_unused]] B b, C c) {
#if defined(XPU_LLM_EMULATE_DPAS)
    const auto value = [](int bits, int i) {
      return widen(Operand{static_cast<uint16_t>(bits >> 16 * i)});
    };
    XPU_LLM_NO_UNROLL
    for (int k = 0; k < kDpasDepth; ++k) {
      const float own = value(b[k / 2], k % 2);
      XPU_LLM_UNROLL
      for (int m = 0; m < kDpasRows; ++m)
        c[m] += own * sycl::group_broadcast(sub, value(a[m], k % kShare), k / kShare);
    }
#elif defined(__SYCL_DEVICE_ONLY__)
    if constexpr (std::is_same_v<Operand, Half>) {
      c = intel_sub_group_f16_f16_matrix_mad_k16(a, b, c);
    } else {
      c = intel_sub_group_bf16_bf16_matrix_mad_k16(a, b, c);
    }
#endif
    return c;
  }
};

}  // namespace xpu_llm
