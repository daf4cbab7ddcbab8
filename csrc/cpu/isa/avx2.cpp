#include "cpu/isa/ymm.h"

namespace xpu_llm {
namespace {

constexpr int kTokensAtOnce = 4;
constexpr int kTilesAtOnce = 1;
constexpr bool prefetches_for_one_token() { return true; }
constexpr bool interleaves_prefetches() { return false; }
constexpr int kByteZeroLeft = 0;

// Two int16 sums for each lane: 16 products of at most 15 * 127 cannot overflow one.
struct NibbleSums {
  __m256i low, high;

  NibbleSums() = default;
  explicit NibbleSums(Ints words) : low(words.low), high(words.high) {}
};

XPU_LLM_INLINE __m256i add_pairs(__m256i shorts) {
  return _mm256_madd_epi16(shorts, _mm256_set1_epi16(1));
}

XPU_LLM_INLINE void add_nibble_products(NibbleSums& sums, Codes codes, const int8_t* four) {
  const __m256i x = _mm256_set1_epi32(load_32(four));
  sums.low = _mm256_add_epi16(sums.low, _mm256_maddubs_epi16(codes.low, x));
  sums.high = _mm256_add_epi16(sums.high, _mm256_maddubs_epi16(codes.high, x));
  XPU_LLM_PIN(sums.low);
  XPU_LLM_PIN(sums.high);
}

XPU_LLM_INLINE Floats to_floats(NibbleSums sums, int32_t offset) {
  return to_floats(Ints{add_pairs(sums.low), add_pairs(sums.high)}, offset);
}

// For 5-bit codes, whose sums wrap around until each has its own share of the zero point off.
XPU_LLM_INLINE Floats wrapped_to_floats(NibbleSums sums, int32_t offsets) {
  const __m256i shift = _mm256_set1_epi32(offsets);
  return {_mm256_cvtepi32_ps(add_pairs(_mm256_add_epi16(sums.low, shift))),
          _mm256_cvtepi32_ps(add_pairs(_mm256_add_epi16(sums.high, shift)))};
}

// Those shares, for each run of 32 inputs.
template <int Runs>
XPU_LLM_INLINE void store_zero_point_shares(NibbleSums, const int8_t* codes, int zero,
                                            int32_t (&offsets)[Runs]) {
  __m256i sums = _mm256_maddubs_epi16(_mm256_set1_epi8(static_cast<char>(zero)), load_256(codes));
  sums = _mm256_add_epi16(sums, _mm256_shuffle_epi32(sums, 0x4E));
  sums = _mm256_add_epi16(sums, _mm256_shuffle_epi32(sums, 0xB1));
  sums = _mm256_sub_epi16(_mm256_setzero_si256(), sums);
  const __m128i first = _mm256_castsi256_si128(sums), second = _mm256_extracti128_si256(sums, 1);
  offsets[Runs - 1] = _mm_cvtsi128_si32(second);
  offsets[0] = _mm_cvtsi128_si32(Runs == 1 ? _mm_add_epi16(first, second) : first);
}

XPU_LLM_INLINE Ints times_step(NibbleSums sums, Codes steps, int byte) {
  return shorts_times_steps({sums.low, sums.high}, steps, byte, byte);
}

XPU_LLM_INLINE void add_small_products(Ints& sums, Codes codes, const int8_t* four) {
  const __m256i x = _mm256_set1_epi32(load_32(four));
  sums.low = _mm256_add_epi32(sums.low, add_pairs(_mm256_maddubs_epi16(codes.low, x)));
  sums.high = _mm256_add_epi32(sums.high, add_pairs(_mm256_maddubs_epi16(codes.high, x)));
  XPU_LLM_PIN(sums.low);
  XPU_LLM_PIN(sums.high);
}

// Unsigned 8-bit codes would saturate maddubs, so center them and move their signs to x.
XPU_LLM_INLINE void add_byte_products(Ints& sums, Codes codes, const int8_t* four) {
  const __m256i x = _mm256_set1_epi32(load_32(four));
  const auto products = [&](__m256i half) {
    const __m256i centered = _mm256_xor_si256(half, _mm256_set1_epi8(-128));
    return add_pairs(
        _mm256_maddubs_epi16(_mm256_abs_epi8(centered), _mm256_sign_epi8(x, centered)));
  };
  sums.low = _mm256_add_epi32(sums.low, products(codes.low));
  sums.high = _mm256_add_epi32(sums.high, products(codes.high));
  XPU_LLM_PIN(sums.low);
  XPU_LLM_PIN(sums.high);
}

}  // namespace
}  // namespace xpu_llm

#define XPU_LLM_ENTRY avx2_entries
#include "cpu/kernels/run.h"
