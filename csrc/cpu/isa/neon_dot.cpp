// Vectors as four 128-bit registers. portable.h says what each operation does.
#include <arm_neon.h>

#include <cstring>

#include "compiler.h"
#include "rotation.h"
#include "scalars.h"

namespace xpu_llm {
namespace {

constexpr int kAccumulators = 6;
constexpr int kTokensAtOnce = 4;
constexpr int kTilesAtOnce = 1;
constexpr bool prefetches_for_one_token() { return true; }
constexpr bool interleaves_prefetches() { return false; }
constexpr float kE4m3Gain = 256.0f;
constexpr int kByteZeroLeft = 0;

struct Floats {
  float32x4_t part[4];
};
struct Ints {
  int32x4_t part[4];
};
struct Codes {
  uint8x16_t part[4];
};
using NibbleSums = Ints;

template <class Vector = Floats, class Part>
XPU_LLM_INLINE Vector each(Part part) {
  return {{part(0), part(1), part(2), part(3)}};
}

XPU_LLM_INLINE float32x4_t widen_halves(uint16x4_t bits) {
  return vcvt_f32_f16(vreinterpret_f16_u16(bits));
}

XPU_LLM_INLINE Floats splat(float value) {
  return each([&](int) { return vdupq_n_f32(value); });
}
XPU_LLM_INLINE Floats load(const float* from) {
  return each([&](int i) { return vld1q_f32(from + 4 * i); });
}
XPU_LLM_INLINE Floats load(const Half* from) {
  return each([&](int i) { return widen_halves(vld1_u16(&from[4 * i].bits)); });
}
XPU_LLM_INLINE Floats load(const Bf16* from) {
  return each(
      [&](int i) { return vreinterpretq_f32_u32(vshll_n_u16(vld1_u16(&from[4 * i].bits), 16)); });
}
// E4M3's bits, put in a half's fields, are the value divided by 256, subnormals included.
XPU_LLM_INLINE Floats load(const E4m3* from) {
  return each([&](int i) {
    const int16x8_t shifted = vshll_n_s8(vreinterpret_s8_u8(vld1_u8(&from[i / 2 * 8].bits)), 7);
    const uint16x8_t halves = vandq_u16(vreinterpretq_u16_s16(shifted), vdupq_n_u16(0xBF80));
    return widen_halves(i % 2 ? vget_high_u16(halves) : vget_low_u16(halves));
  });
}
XPU_LLM_INLINE Floats load(const E5m2* from) {
  return each([&](int i) {
    const uint16x8_t halves = vshll_n_u8(vld1_u8(&from[i / 2 * 8].bits), 8);
    return widen_halves(i % 2 ? vget_high_u16(halves) : vget_low_u16(halves));
  });
}
XPU_LLM_INLINE Floats load(const int8_t* from) {
  return each([&](int i) {
    const int16x8_t shorts = vmovl_s8(vld1_s8(from + i / 2 * 8));
    return vcvtq_f32_s32(vmovl_s16(i % 2 ? vget_high_s16(shorts) : vget_low_s16(shorts)));
  });
}
XPU_LLM_INLINE void store(float* to, Floats a) {
  XPU_LLM_UNROLL
  for (int i = 0; i < 4; ++i) vst1q_f32(to + 4 * i, a.part[i]);
}

XPU_LLM_INLINE Floats operator+(Floats a, Floats b) {
  return each([&](int i) { return vaddq_f32(a.part[i], b.part[i]); });
}
XPU_LLM_INLINE Floats operator-(Floats a, Floats b) {
  return each([&](int i) { return vsubq_f32(a.part[i], b.part[i]); });
}
XPU_LLM_INLINE Floats operator*(Floats a, Floats b) {
  return each([&](int i) { return vmulq_f32(a.part[i], b.part[i]); });
}
XPU_LLM_INLINE Floats operator/(Floats a, Floats b) {
  return each([&](int i) { return vdivq_f32(a.part[i], b.part[i]); });
}
XPU_LLM_INLINE Floats mul_add(Floats a, Floats b, Floats c) {
  return each([&](int i) { return vfmaq_f32(c.part[i], a.part[i], b.part[i]); });
}
XPU_LLM_INLINE Floats if_less(Floats a, Floats b, Floats then, Floats otherwise) {
  return each([&](int i) {
    return vbslq_f32(vcltq_f32(a.part[i], b.part[i]), then.part[i], otherwise.part[i]);
  });
}
XPU_LLM_INLINE Floats maximum(Floats a, Floats b) {
  return each([&](int i) { return vmaxq_f32(a.part[i], b.part[i]); });
}
XPU_LLM_INLINE Floats shift_into_exponent(Floats a) {
  return each([&](int i) {
    return vreinterpretq_f32_u32(vshlq_n_u32(vreinterpretq_u32_f32(a.part[i]), 23));
  });
}

XPU_LLM_INLINE float32x4_t add_parts(Floats a) {
  return vaddq_f32(vaddq_f32(a.part[0], a.part[1]), vaddq_f32(a.part[2], a.part[3]));
}
XPU_LLM_INLINE float sum_lanes(Floats a) { return vaddvq_f32(add_parts(a)); }
XPU_LLM_INLINE float max_lane(Floats a) {
  return vmaxvq_f32(vmaxq_f32(vmaxq_f32(a.part[0], a.part[1]), vmaxq_f32(a.part[2], a.part[3])));
}
XPU_LLM_INLINE float largest_magnitude(Floats a, Floats b) {
  return max_lane(
      each([&](int i) { return vmaxq_f32(vabsq_f32(a.part[i]), vabsq_f32(b.part[i])); }));
}
XPU_LLM_INLINE Floats sum_each(const Floats* vectors) {
  const auto pair = [&](int i) {
    return vpaddq_f32(add_parts(vectors[i]), add_parts(vectors[i + 1]));
  };
  return each([&](int i) { return vpaddq_f32(pair(4 * i), pair(4 * i + 2)); });
}
XPU_LLM_INLINE void store_transposed(float* to, const Floats* vectors) {
  for (int row = 0; row < 16; row += 4) {
    for (int part = 0; part < 4; ++part) {
      const float32x4x2_t even = vzipq_f32(vectors[row].part[part], vectors[row + 2].part[part]);
      const float32x4x2_t odd = vzipq_f32(vectors[row + 1].part[part], vectors[row + 3].part[part]);
      XPU_LLM_UNROLL
      for (int i = 0; i < 4; ++i)
        vst1q_f32(to + 16 * (4 * part + i) + row,
                  vzipq_f32(even.val[i / 2], odd.val[i / 2]).val[i % 2]);
    }
  }
}

XPU_LLM_INLINE void store_hadamard(float* to, Floats a, Floats b) {
  store(to, a);
  store(to + 16, b);
  hadamard<32>(to);
}

XPU_LLM_INLINE int32_t store_rounded(int8_t* to, Floats a, Floats b) {
  const auto bytes = [](Floats x) {
    const auto shorts = [&](int i) { return vqmovn_s32(vcvtnq_s32_f32(x.part[i])); };
    return vcombine_s8(vqmovn_s16(vcombine_s16(shorts(0), shorts(1))),
                       vqmovn_s16(vcombine_s16(shorts(2), shorts(3))));
  };
  const int8x16_t low = bytes(a), high = bytes(b);
  vst1q_s8(to, low);
  vst1q_s8(to + 16, high);
  return vaddlvq_s8(low) + vaddlvq_s8(high);
}

XPU_LLM_INLINE Codes load_codes(const uint8_t* from) {
  return each<Codes>([&](int i) { return vld1q_u8(from + 16 * i); });
}
XPU_LLM_INLINE Codes operator<<(Codes a, int bits) {
  return each<Codes>([&](int i) {
    return vreinterpretq_u8_u32(vshlq_u32(vreinterpretq_u32_u8(a.part[i]), vdupq_n_s32(bits)));
  });
}
XPU_LLM_INLINE Codes operator>>(Codes a, int bits) { return a << -bits; }
XPU_LLM_INLINE Codes operator&(Codes a, uint32_t mask) {
  return each<Codes>(
      [&](int i) { return vandq_u8(a.part[i], vreinterpretq_u8_u32(vdupq_n_u32(mask))); });
}
XPU_LLM_INLINE Codes operator|(Codes a, Codes b) {
  return each<Codes>([&](int i) { return vorrq_u8(a.part[i], b.part[i]); });
}
XPU_LLM_INLINE Codes splat_word(uint32_t word) {
  return each<Codes>([&](int) { return vreinterpretq_u8_u32(vdupq_n_u32(word)); });
}
XPU_LLM_INLINE Ints as_ints(Codes words) {
  return each<Ints>([&](int i) { return vreinterpretq_s32_u8(words.part[i]); });
}
XPU_LLM_INLINE Codes operator^(Codes a, Codes b) {
  return each<Codes>([&](int i) { return veorq_u8(a.part[i], b.part[i]); });
}
XPU_LLM_INLINE Floats as_floats(Codes words, int32_t plus) {
  return each([&](int i) {
    return vreinterpretq_f32_s32(vaddq_s32(vreinterpretq_s32_u8(words.part[i]), vdupq_n_s32(plus)));
  });
}
XPU_LLM_INLINE Codes load_shorts(const uint16_t* from) {
  return each<Codes>(
      [&](int i) { return vreinterpretq_u8_u32(vmovl_u16(vld1_u16(from + 4 * i))); });
}
XPU_LLM_INLINE Codes words_at(const uint32_t* table, Codes indices) {
  return each<Codes>([&](int i) {
    const uint32x4_t at = vreinterpretq_u32_u8(indices.part[i]);
    uint32x4_t words = vld1q_dup_u32(table + vgetq_lane_u32(at, 0));
    words = vld1q_lane_u32(table + vgetq_lane_u32(at, 1), words, 1);
    words = vld1q_lane_u32(table + vgetq_lane_u32(at, 2), words, 2);
    return vreinterpretq_u8_u32(vld1q_lane_u32(table + vgetq_lane_u32(at, 3), words, 3));
  });
}
XPU_LLM_INLINE void words_at(const uint64_t* table, Codes indices, Codes& low, Codes& high) {
  const auto two = [&](uint32_t first, uint32_t second) {
    return vreinterpretq_u32_u64(vcombine_u64(vld1_u64(table + first), vld1_u64(table + second)));
  };
  XPU_LLM_UNROLL
  for (int i = 0; i < 4; ++i) {
    const uint32x4_t at = vreinterpretq_u32_u8(indices.part[i]);
    const uint32x4x2_t halves = vuzpq_u32(two(vgetq_lane_u32(at, 0), vgetq_lane_u32(at, 1)),
                                          two(vgetq_lane_u32(at, 2), vgetq_lane_u32(at, 3)));
    low.part[i] = vreinterpretq_u8_u32(halves.val[0]);
    high.part[i] = vreinterpretq_u8_u32(halves.val[1]);
  }
}
XPU_LLM_INLINE Codes signed_bytes(Codes bytes, Codes signs, int bit, int zero) {
  const uint8x16_t zeros = vdupq_n_u8(zero), mask = vdupq_n_u8(1 << bit);
  return each<Codes>([&](int i) {
    return vbslq_u8(vtstq_u8(signs.part[i], mask), vsubq_u8(zeros, bytes.part[i]),
                    vaddq_u8(zeros, bytes.part[i]));
  });
}
XPU_LLM_INLINE Codes entries_at(const uint8_t* table, Codes codes) {
  return each<Codes>([&](int i) { return vqtbl1q_u8(vld1q_u8(table), codes.part[i]); });
}
XPU_LLM_INLINE void store_by_input(uint8_t* to, Codes codes) {
  const uint8x16x2_t first = vuzpq_u8(codes.part[0], codes.part[1]);
  const uint8x16x2_t second = vuzpq_u8(codes.part[2], codes.part[3]);
  XPU_LLM_UNROLL
  for (int i = 0; i < 4; ++i)
    vst1q_u8(to + 16 * i, vuzpq_u8(first.val[i % 2], second.val[i % 2]).val[i / 2]);
}

XPU_LLM_INLINE void add_nibble_products(NibbleSums& sums, Codes codes, const int8_t* four) {
  int32_t word;
  std::memcpy(&word, four, sizeof word);
  const int8x16_t x = vreinterpretq_s8_s32(vdupq_n_s32(word));
  sums = each<Ints>(
      [&](int i) { return vdotq_s32(sums.part[i], vreinterpretq_s8_u8(codes.part[i]), x); });
}
XPU_LLM_INLINE void add_small_products(Ints& sums, Codes codes, const int8_t* four) {
  add_nibble_products(sums, codes, four);
}
// The instruction takes signed bytes only, so center the codes.
XPU_LLM_INLINE void add_byte_products(Ints& sums, Codes codes, const int8_t* four) {
  add_nibble_products(
      sums, each<Codes>([&](int i) { return veorq_u8(codes.part[i], vdupq_n_u8(128)); }), four);
}
XPU_LLM_INLINE Ints operator+(Ints a, Ints b) {
  return each<Ints>([&](int i) { return vaddq_s32(a.part[i], b.part[i]); });
}
XPU_LLM_INLINE Ints times_step(NibbleSums sums, Codes steps, int byte) {
  const Ints top = as_ints((steps << (24 - 8 * byte)) & 0xFF000000u);
  return each<Ints>([&](int i) { return vmulq_s32(sums.part[i], vshrq_n_s32(top.part[i], 16)); });
}
XPU_LLM_INLINE Ints steps_times_pair(Codes steps, int byte, const int16_t* two) {
  const auto all = [&](int i) { return as_ints(splat_word(static_cast<uint32_t>(two[i]))); };
  return times_step(all(0), steps, byte) + times_step(all(1), steps, byte + 1);
}
XPU_LLM_INLINE Floats to_floats(Ints sums, int32_t offset) {
  return each([&](int i) { return vcvtq_f32_s32(vaddq_s32(sums.part[i], vdupq_n_s32(offset))); });
}

}  // namespace
}  // namespace xpu_llm

#define XPU_LLM_ENTRY neon_dot_entries
#include "cpu/kernels/run.h"
