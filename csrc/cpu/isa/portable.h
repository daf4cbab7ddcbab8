// The vector operations that the kernels are written in, as plain loops. Every other instruction
// set's header offers the same names. A vector always has 16 lanes: one for each row of a tile.
#pragma once

#include <cstring>

#include "compiler.h"
#include "rotation.h"
#include "scalars.h"

namespace xpu_llm {
namespace {

// How many vectors of accumulators fit in registers beside their operands.
constexpr int kAccumulators = 4;
// How many tokens share each load of a tile's codes, and how many tiles each load of an input.
constexpr int kTokensAtOnce = 4;
constexpr int kTilesAtOnce = 1;
// Whether one token's pass over the weights gains from prefetching them.
constexpr bool prefetches_for_one_token() { return true; }
// Whether it gains from asking for several pages at once.
constexpr bool interleaves_prefetches() { return false; }
// load(const E4m3*) gives the values divided by this, where that is cheaper.
constexpr float kE4m3Gain = 1.0f;
// add_byte_products takes the zero point out of the codes, or leaves this much of it in.
constexpr int kByteZeroLeft = 128;

struct Floats {
  float lane[16];
};
struct Ints {
  int32_t lane[16];
};
// Four codes for each lane.
struct Codes {
  uint8_t byte[64];
};
// Sums of up to 32 products of 4-bit codes, in whatever form is cheapest.
using NibbleSums = Ints;

template <class Lane>
XPU_LLM_INLINE Floats each(Lane lane) {
  Floats out;
  XPU_LLM_KEEP_LOOP
  for (int i = 0; i < 16; ++i) out.lane[i] = lane(i);
  return out;
}

XPU_LLM_INLINE Floats splat(float value) {
  return each([&](int) { return value; });
}
template <class T>
XPU_LLM_INLINE Floats load(const T* from) {
  return each([&](int i) { return to_float(from[i]); });
}
XPU_LLM_INLINE void store(float* to, Floats a) { std::memcpy(to, a.lane, sizeof a); }

XPU_LLM_INLINE Floats operator+(Floats a, Floats b) {
  return each([&](int i) { return a.lane[i] + b.lane[i]; });
}
XPU_LLM_INLINE Floats operator-(Floats a, Floats b) {
  return each([&](int i) { return a.lane[i] - b.lane[i]; });
}
XPU_LLM_INLINE Floats operator*(Floats a, Floats b) {
  return each([&](int i) { return a.lane[i] * b.lane[i]; });
}
XPU_LLM_INLINE Floats operator/(Floats a, Floats b) {
  return each([&](int i) { return a.lane[i] / b.lane[i]; });
}
XPU_LLM_INLINE Floats mul_add(Floats a, Floats b, Floats c) { return a * b + c; }

// a < b ? then : otherwise
XPU_LLM_INLINE Floats if_less(Floats a, Floats b, Floats then, Floats otherwise) {
  return each([&](int i) { return a.lane[i] < b.lane[i] ? then.lane[i] : otherwise.lane[i]; });
}
// A NaN in b comes through.
XPU_LLM_INLINE Floats maximum(Floats a, Floats b) { return if_less(b, a, a, b); }

// Moves the low bits of each float into its exponent.
XPU_LLM_INLINE Floats shift_into_exponent(Floats a) {
  return each([&](int i) { return from_bits(bits_of(a.lane[i]) << 23); });
}

XPU_LLM_NOINLINE float sum_lanes(Floats a) {
  for (int half = 8; half; half /= 2)
    for (int i = 0; i < half; ++i) a.lane[i] += a.lane[i + half];
  return a.lane[0];
}
XPU_LLM_INLINE float max_lane(Floats a) {
  for (int i = 1; i < 16; ++i) a.lane[0] = larger(a.lane[0], a.lane[i]);
  return a.lane[0];
}
// NaN if any lane is.
XPU_LLM_INLINE float largest_magnitude(Floats a, Floats b) {
  uint32_t bits = 0;
  for (int i = 0; i < 16; ++i)
    bits = larger(bits, larger(magnitude_bits(a.lane[i]), magnitude_bits(b.lane[i])));
  return from_bits(bits);
}
// Lane i is the sum of the lanes of vectors[i].
XPU_LLM_NOINLINE Floats sum_each(const Floats* vectors) {
  return each([&](int i) { return sum_lanes(vectors[i]); });
}
// Writes 16 vectors' lanes as 16 rows of 16 floats.
XPU_LLM_NOINLINE void store_transposed(float* to, const Floats* vectors) {
  for (int i = 0; i < 16; ++i) store(to + 16 * i, each([&](int j) { return vectors[j].lane[i]; }));
}

// Writes the Hadamard transform of 32 values.
XPU_LLM_INLINE void store_hadamard(float* to, Floats a, Floats b) {
  store(to, a);
  store(to + 16, b);
  hadamard<32>(to);
}

// Rounds 32 values within +-127 to nearest even, and returns their sum.
XPU_LLM_INLINE int32_t store_rounded(int8_t* to, Floats a, Floats b) {
  const Floats magic = splat(12582912.0f);
  const Floats halves[] = {a + magic, b + magic};
  int32_t sum = 0;
  for (int i = 0; i < 32; ++i) {
    to[i] = static_cast<int8_t>(bits_of(halves[i / 16].lane[i % 16]));
    sum += to[i];
  }
  return sum;
}

XPU_LLM_INLINE Codes load_codes(const uint8_t* from) {
  Codes codes;
  std::memcpy(codes.byte, from, sizeof codes);
  return codes;
}
template <class Word>
XPU_LLM_INLINE Codes each_word(Word word) {
  uint32_t words[16];
  XPU_LLM_KEEP_LOOP
  for (int i = 0; i < 16; ++i) words[i] = word(i);
  return __builtin_bit_cast(Codes, words);
}
XPU_LLM_INLINE uint32_t word_of(const Codes& codes, int lane) {
  uint32_t word;
  std::memcpy(&word, codes.byte + 4 * lane, sizeof word);
  return word;
}

// These take a lane's four codes as one 32-bit word.
XPU_LLM_INLINE Codes operator>>(Codes a, int bits) {
  return each_word([&](int i) { return word_of(a, i) >> bits; });
}
XPU_LLM_INLINE Codes operator<<(Codes a, int bits) {
  return each_word([&](int i) { return word_of(a, i) << bits; });
}
XPU_LLM_INLINE Codes operator&(Codes a, uint32_t mask) {
  return each_word([&](int i) { return word_of(a, i) & mask; });
}
XPU_LLM_INLINE Codes operator|(Codes a, Codes b) {
  return each_word([&](int i) { return word_of(a, i) | word_of(b, i); });
}
XPU_LLM_INLINE Codes operator^(Codes a, Codes b) {
  return each_word([&](int i) { return word_of(a, i) ^ word_of(b, i); });
}
XPU_LLM_INLINE Codes splat_word(uint32_t word) {
  return each_word([&](int) { return word; });
}
XPU_LLM_INLINE Ints as_ints(Codes words) { return __builtin_bit_cast(Ints, words); }
// The floats whose bits are each word plus a constant.
XPU_LLM_INLINE Floats as_floats(Codes words, int32_t plus) {
  return each([&](int i) { return from_bits(word_of(words, i) + plus); });
}
// Each lane's word is a 16-bit integer.
XPU_LLM_INLINE Codes load_shorts(const uint16_t* from) {
  return each_word([&](int i) { return from[i]; });
}
// Each word replaced by that entry.
XPU_LLM_NOINLINE Codes words_at(const uint32_t* table, Codes indices) {
  return each_word([&](int i) { return table[word_of(indices, i)]; });
}
// The same for the low and the high halves of wider entries.
XPU_LLM_NOINLINE void words_at(const uint64_t* table, Codes indices, Codes& low, Codes& high) {
  low = each_word([&](int i) { return static_cast<uint32_t>(table[word_of(indices, i)]); });
  high = each_word([&](int i) { return static_cast<uint32_t>(table[word_of(indices, i)] >> 32); });
}
XPU_LLM_NOINLINE Codes signed_bytes(Codes bytes, Codes signs, int bit, int zero) {
  return each_word([&](int i) {
    return xpu_llm::signed_bytes(word_of(bytes, i), word_of(signs, i), bit, zero);
  });
}

// Each code, which is below 16, replaced by that entry.
XPU_LLM_NOINLINE Codes entries_at(const uint8_t* table, Codes codes) {
  for (uint8_t& byte : codes.byte) byte = table[byte];
  return codes;
}
// Writes every lane's first code, then every lane's second, and so on.
XPU_LLM_NOINLINE void store_by_input(uint8_t* to, Codes codes) {
  for (int i = 0; i < 64; ++i) to[i] = codes.byte[i % 16 * 4 + i / 16];
}

// Adds to each lane the dot product of its four codes with the same four activations.
XPU_LLM_INLINE void add_byte_products(Ints& sums, Codes codes, const int8_t* four) {
  XPU_LLM_KEEP_LOOP
  for (int i = 0; i < 16; ++i) {
    const uint8_t* code = codes.byte + 4 * i;
    sums.lane[i] += code[0] * four[0] + code[1] * four[1] + code[2] * four[2] + code[3] * four[3];
  }
}
XPU_LLM_INLINE void add_nibble_products(NibbleSums& sums, Codes codes, const int8_t* four) {
  add_byte_products(sums, codes, four);
}
// For codes below 128.
XPU_LLM_INLINE void add_small_products(Ints& sums, Codes codes, const int8_t* four) {
  add_byte_products(sums, codes, four);
}
XPU_LLM_INLINE Ints operator+(Ints a, Ints b) {
  XPU_LLM_KEEP_LOOP
  for (int i = 0; i < 16; ++i) a.lane[i] += b.lane[i];
  return a;
}
// A step is a signed byte of a lane's word, times 256. The sums must fit 16 bits.
XPU_LLM_NOINLINE Ints times_step(NibbleSums sums, Codes steps, int byte) {
  for (int i = 0; i < 16; ++i) sums.lane[i] *= 256 * static_cast<int8_t>(steps.byte[4 * i + byte]);
  return sums;
}
// That step and the next, each times one of the same two numbers.
XPU_LLM_NOINLINE Ints steps_times_pair(Codes steps, int byte, const int16_t* two) {
  Ints first, second;
  for (int i = 0; i < 16; ++i) first.lane[i] = two[0], second.lane[i] = two[1];
  return times_step(first, steps, byte) + times_step(second, steps, byte + 1);
}
XPU_LLM_INLINE Floats to_floats(Ints sums, int32_t offset) {
  return each([&](int i) { return static_cast<float>(sums.lane[i] + offset); });
}

}  // namespace
}  // namespace xpu_llm
