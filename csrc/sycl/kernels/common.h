// Loads, conversions and work-item indices that the kernels share.
#pragma once

#include <cmath>
#include <sycl/sycl.hpp>

#include "sycl/arguments.h"
#include "tiles.h"

namespace xpu_llm {

struct Item {
  XPU_LLM_INLINE Item(sycl::nd_item<1> item)
      : all(item.get_group()),
        sub(item.get_sub_group()),
        group(static_cast<int>(item.get_group(0))),
        index(static_cast<int>(item.get_local_id(0))),
        sub_index(uniform(static_cast<int>(sub.get_group_linear_id()))),
        lane(static_cast<int>(sub.get_local_linear_id())) {}

  // Tells the compiler that all lanes hold the same value, so that it needs one scalar register.
  XPU_LLM_INLINE int uniform(int value) const { return sycl::group_broadcast(sub, value, 0); }
  // What is computed from this stays where it is written, and holds no register through a loop.
  XPU_LLM_INLINE int unhoisted_lane() const { return lane + uniform(0); }
  // For local memory alone: sycl::group_barrier also empties the first-level cache.
  XPU_LLM_INLINE void barrier() const {
#ifdef __SYCL_DEVICE_ONLY__
    using Memory = __spv::MemorySemanticsMask;
    __spirv_ControlBarrier(__spv::Scope::Workgroup, __spv::Scope::Workgroup,
                           Memory::AcquireRelease | Memory::WorkgroupMemory);
#endif
  }
  XPU_LLM_INLINE float sum_lanes(float value) const {
    return sycl::reduce_over_group(sub, value, sycl::plus<>());
  }
  template <class T>
  XPU_LLM_INLINE T& local() const {
    return *sycl::ext::oneapi::group_local_memory_for_overwrite<T>(all);
  }

  sycl::group<1> all;
  sycl::sub_group sub;
  int group;
  int index;
  int sub_index;
  int lane;
};

// N values that are read or written as one message.
template <class T, int N>
struct alignas(sizeof(T) * N < 16 ? sizeof(T) * (N & -N) : 16) Pack {
  T at[N];
};

XPU_LLM_INLINE float half_to_float(uint32_t bits) {
  return sycl::bit_cast<sycl::half>(static_cast<uint16_t>(bits));
}

// What widen() divides a T by. E4M3's bits, put in a half's fields, are a 256th of the value.
template <class T>
constexpr float kGain = std::is_same_v<T, E4m3> ? 256.0f : 1.0f;

XPU_LLM_INLINE float widen(float value) { return value; }
XPU_LLM_INLINE float widen(Half value) { return half_to_float(value.bits); }
XPU_LLM_INLINE float widen(Bf16 value) { return to_float(value); }
XPU_LLM_INLINE float widen(E4m3 value) {
  return half_to_float(static_cast<uint32_t>(static_cast<int8_t>(value.bits)) << 7 & 0xBF80);
}
XPU_LLM_INLINE float widen(E5m2 value) { return half_to_float(uint32_t{value.bits} << 8); }
XPU_LLM_INLINE float widen(int8_t value) { return value; }

// The 4 / sizeof(T) values of a word.
template <class T>
XPU_LLM_INLINE void widen_word(uint32_t word, float* to) {
  if constexpr (std::is_same_v<T, float>) {
    to[0] = from_bits(word);
  } else if constexpr (std::is_same_v<T, Bf16>) {
    to[0] = from_bits(word << 16);
    to[1] = from_bits(word & 0xFFFF0000);
  } else if constexpr (std::is_same_v<T, Half>) {
    to[0] = half_to_float(word);
    to[1] = half_to_float(word >> 16);
  } else if constexpr (std::is_same_v<T, int8_t>) {
    XPU_LLM_UNROLL
    for (int i = 0; i < 4; ++i) to[i] = static_cast<int8_t>(word >> 8 * i);
  } else {
    XPU_LLM_UNROLL
    for (int odd = 0; odd < 2; ++odd) {
      const uint32_t high_bytes = odd ? word : word << 8;
      const uint32_t halves = std::is_same_v<T, E5m2>
                                  ? high_bytes & 0xFF00FF00
                                  : (high_bytes >> 1 & 0x3F803F80) | (high_bytes & 0x80008000);
      to[odd] = half_to_float(halves);
      to[odd + 2] = half_to_float(halves >> 16);
    }
  }
}

// Loads whole words where it can, since a GPU gathers narrower types one element at a time.
template <int N, class T>
XPU_LLM_INLINE Pack<float, N> load_aligned(const T* from) {
  constexpr int kPerWord = 4 / sizeof(T);
  constexpr int kWords = N / kPerWord < 4 ? N / kPerWord : 4;
  Pack<float, N> out;
  if constexpr (kWords == 0) {
    XPU_LLM_UNROLL
    for (int i = 0; i < N; ++i) out.at[i] = widen(from[i]);
  } else {
    XPU_LLM_UNROLL
    for (int first = 0; first < N; first += kWords * kPerWord) {
      const auto words = *reinterpret_cast<const sycl::vec<uint32_t, kWords>*>(from + first);
      XPU_LLM_UNROLL
      for (int w = 0; w < kWords; ++w) widen_word<T>(words[w], out.at + first + w * kPerWord);
    }
  }
  return out;
}

// The first `count` of N elements, and zeros.
template <int N, class T>
XPU_LLM_INLINE Pack<float, N> load_unaligned(const T* from, int count) {
  Pack<float, N> out;
  XPU_LLM_UNROLL
  for (int i = 0; i < N; ++i) out.at[i] = i < count ? widen(from[i]) : 0.0f;
  return out;
}

// Calls body with a pointer to the floats that `data` holds.
template <class Byte, class Body>
XPU_LLM_INLINE auto with_floats(Byte* data, DType dtype, Body body) {
  constexpr bool kConst = std::is_const_v<Byte>;
  if (dtype == DType::bf16)
    return body(reinterpret_cast<std::conditional_t<kConst, const Bf16, Bf16>*>(data));
  if (dtype == DType::f16)
    return body(reinterpret_cast<std::conditional_t<kConst, const Half, Half>*>(data));
  return body(reinterpret_cast<std::conditional_t<kConst, const float, float>*>(data));
}

XPU_LLM_INLINE float element(const uint8_t* data, DType dtype, int index) {
  return with_floats(data, dtype, [&](const auto* floats) { return widen(floats[index]); });
}

template <class T>
XPU_LLM_INLINE void narrow(T& out, float value) {
  if constexpr (std::is_same_v<T, Half>) {
    out.bits = sycl::bit_cast<uint16_t>(sycl::half(value));
  } else {
    assign(out, value);
  }
}

template <class T>
constexpr DType kDTypeOf = std::is_same_v<T, float>  ? DType::f32
                           : std::is_same_v<T, Half> ? DType::f16
                           : std::is_same_v<T, Bf16> ? DType::bf16
                           : std::is_same_v<T, E4m3> ? DType::e4m3
                           : std::is_same_v<T, E5m2> ? DType::e5m2
                                                     : DType::int8;

template <class Weight>
constexpr bool kIsTile = false;
template <int Bits, class S, class Levels>
constexpr bool kIsTile<Tile<Bits, S, Levels>> = true;

// Reads one row, with the GPU's own conversions.
struct LaneReader : RowReader {
  using RowReader::RowReader;

  XPU_LLM_INLINE float half(int at) const { return widen(get<Half>(at)); }
  template <class Fp8>
  static XPU_LLM_INLINE float value(Fp8 code) {
    return widen(code) * kGain<Fp8>;
  }
};

// Row `row`'s first block, or its first element.
template <class Weight>
XPU_LLM_INLINE auto row_start(const uint8_t* data, int row, int width) {
  if constexpr (kIsTile<Weight>) {
    const uint32_t row_bytes = Weight::row_bytes(static_cast<uint32_t>(ceil_div(width, kBlock)));
    return data + uint64_t{static_cast<uint32_t>(row) / kTileRows} * row_bytes;
  } else {
    return reinterpret_cast<const Weight*>(data) +
           uint64_t{static_cast<uint32_t>(row)} * static_cast<uint32_t>(width);
  }
}

XPU_LLM_INLINE uint64_t row_offset(int row, int width) {
  return uint64_t{static_cast<uint32_t>(row)} * static_cast<uint32_t>(width);
}

}  // namespace xpu_llm
