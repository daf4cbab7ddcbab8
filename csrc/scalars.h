// Number formats and index arithmetic for CPU and SYCL kernels alike. Everything is static, so
// that the linker never swaps a function for its copy from a wider instruction set.
#pragma once

#include <cstdint>
#include <type_traits>

#include "ops.h"

namespace xpu_llm {

struct Half {
  uint16_t bits;
};
struct Bf16 {
  uint16_t bits;
};
struct E4m3 {
  uint8_t bits;
};
struct E5m2 {
  uint8_t bits;
};

// A cache of these has a scale for each token and head, which brings it up to the largest code.
template <class T>
constexpr bool kIsCode = sizeof(T) == 1;
template <class T>
constexpr float kLargestCode = std::is_same_v<T, E4m3>   ? 448.0f
                               : std::is_same_v<T, E5m2> ? 57344.0f
                                                         : 127.0f;
static constexpr bool is_code(DType dtype) { return dtype >= DType::e4m3; }
static constexpr int size_of(DType dtype) {
  return dtype == DType::f32 ? 4 : is_code(dtype) ? 1 : 2;
}

// Added to the squared length of the delta rule's queries and keys.
constexpr float kUnitEps = 1e-6f;
// Below this a block counts as zero, which keeps reciprocals finite.
constexpr float kTiny = 1e-30f;

template <class T>
static constexpr T smaller(T a, T b) {
  return b < a ? b : a;
}
template <class T>
static constexpr T larger(T a, T b) {
  return a < b ? b : a;
}
template <class T>
static constexpr T ceil_div(T a, T b) {
  return (a + b - 1) / b;
}
template <class T>
static constexpr T round_up(T a, T b) {
  return ceil_div(a, b) * b;
}

static inline uint32_t bits_of(float value) { return __builtin_bit_cast(uint32_t, value); }
static inline float from_bits(uint32_t bits) { return __builtin_bit_cast(float, bits); }
// Magnitudes order as integers, with NaN on top: an integer maximum never loses one.
static inline uint32_t magnitude_bits(float value) { return bits_of(value) & 0x7FFFFFFF; }

// `zero` plus each byte, or minus it where that byte of `signs` has the bit. `zero` is a power of
// two above every byte.
static inline uint32_t signed_bytes(uint32_t bytes, uint32_t signs, int bit, uint32_t zero) {
  const uint32_t ones = signs >> bit & 0x01010101;
  return (bytes ^ zero * 0x01010101 ^ ones * (2 * zero - 1)) + ones;
}

// A huge activation leaves the rest of its block no int8 steps. So where a block's scale is this
// many times the row's geometric mean, what rounding left over is rounded and multiplied too.
constexpr float kOutlierRatio = 12;
// The first blocks stand for the row, since a GPU may hold no more at once.
constexpr int kOutlierSample = 32;
// A float's bits are nearly its logarithm, so the mean of these gives a geometric mean.
static inline uint32_t log_bits(float scale) { return magnitude_bits(scale) >> 8; }
static inline float outlier_limit(uint32_t log_sum, uint32_t nonzero_blocks) {
  return from_bits(nonzero_blocks ? log_sum / nonzero_blocks << 8 : 0x7F800000) * kOutlierRatio;
}

static inline float to_float(float value) { return value; }
static inline float to_float(Bf16 value) { return from_bits(uint32_t{value.bits} << 16); }

// Widens a float with `Mantissa` bits and exponent bias `Bias`, without making a float subnormal.
template <int Mantissa, int Bias>
static inline float widen_magnitude(uint32_t code) {
  const float normal = from_bits((code << (23 - Mantissa)) + ((127u - Bias) << 23));
  const float subnormal = static_cast<float>(code) * from_bits((128u - Bias - Mantissa) << 23);
  return code < (1u << Mantissa) ? subnormal : normal;
}

// The inverse, rounding to nearest even. Too large a value gives too large a code.
template <int Mantissa, int Bias>
static inline uint32_t narrow_magnitude(uint32_t bits) {
  constexpr int kDropped = 23 - Mantissa;
  constexpr uint32_t kMagic = (128u - Bias + kDropped) << 23;  // its ulp is the subnormals' step
  const uint32_t subnormal = bits_of(from_bits(bits) + from_bits(kMagic)) - kMagic;
  const uint32_t rounded = bits + (1u << (kDropped - 1)) - 1 + ((bits >> kDropped) & 1);
  const uint32_t normal = (rounded >> kDropped) - ((127u - Bias) << Mantissa);
  return bits < (128u - Bias) << 23 ? subnormal : normal;
}

static inline float to_float(Half value) {
  const uint32_t code = value.bits & 0x7FFFu;
  const uint32_t magnitude =
      code >= 0x7C00 ? code << 13 | 0x7F800000 : bits_of(widen_magnitude<10, 15>(code));
  return from_bits(magnitude | (value.bits & 0x8000u) << 16);
}

static inline float to_float(E4m3 value) {
  return from_bits(bits_of(widen_magnitude<3, 7>(value.bits & 0x7Fu)) | (value.bits & 0x80u) << 24);
}

static inline float to_float(E5m2 value) {
  return to_float(Half{static_cast<uint16_t>(value.bits << 8)});
}
static inline float to_float(int8_t value) { return value; }

static inline void assign(float& out, float value) { out = value; }

static inline void assign(Bf16& out, float value) {
  const uint32_t bits = bits_of(value);
  const uint32_t rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16;
  out.bits = static_cast<uint16_t>(magnitude_bits(value) > 0x7F800000 ? 0x7FC0 : rounded);
}

static inline void assign(Half& out, float value) {
  const uint32_t bits = magnitude_bits(value);
  const uint32_t code =
      bits > 0x7F800000 ? 0x7E00 : smaller(narrow_magnitude<10, 15>(bits), 0x7C00u);
  out.bits = static_cast<uint16_t>(code | (bits_of(value) >> 16 & 0x8000));
}

// These three saturate, NaN too: the scale beside the codes is what carries a NaN.
static inline void assign(E4m3& out, float value) {
  const uint32_t code = smaller(narrow_magnitude<3, 7>(magnitude_bits(value)), 0x7Eu);
  out.bits = static_cast<uint8_t>(code | (bits_of(value) >> 24 & 0x80));
}

static inline void assign(E5m2& out, float value) {
  const uint32_t code = smaller(narrow_magnitude<2, 15>(magnitude_bits(value)), 0x7Bu);
  out.bits = static_cast<uint8_t>(code | (bits_of(value) >> 24 & 0x80));
}

static inline void assign(int8_t& out, float value) {
  // Adding 1.5 * 2^23 rounds to nearest even, and leaves the integer in the low bits.
  const float magnitude = from_bits(smaller(magnitude_bits(value), bits_of(127.0f)));
  const int code = bits_of(magnitude + 12582912.0f) & 0x7F;
  out = static_cast<int8_t>(bits_of(value) >> 31 ? -code : code);
}

template <class T>
static inline float code_scale(uint32_t largest_magnitude) {
  return from_bits(larger(largest_magnitude, bits_of(kTiny))) / kLargestCode<T>;
}

// One sequence of a packed batch. Its new tokens are its last `queries` keys.
struct Sequence {
  int index;
  int first_token;
  int queries;
  int length;

  // The index in the sequence of the batch's token `token`.
  int place_of(int token) const { return length - queries + token - first_token; }
};

struct BatchShape {
  int32_t sequences;
  int32_t max_queries;
  int32_t max_length;
};

static inline BatchShape shape_of(const Step& step) {
  return {step.sequences, step.max_queries, step.max_length};
}

static inline Sequence sequence_at(BatchShape shape, const int32_t* starts, const int32_t* lengths,
                                   int index) {
  if (!starts) return {index, index * shape.max_queries, shape.max_queries, shape.max_length};
  return {index, starts[index], starts[index + 1] - starts[index], lengths[index]};
}

static inline Sequence sequence_of_token(BatchShape shape, const int32_t* starts,
                                         const int32_t* lengths, int token) {
  if (!starts) return sequence_at(shape, starts, lengths, token / shape.max_queries);
  int low = 0;
  for (int high = shape.sequences; high - low > 1;) {
    const int middle = (low + high) / 2;
    if (starts[middle] <= token) {
      low = middle;
    } else {
      high = middle;
    }
  }
  return sequence_at(shape, starts, lengths, low);
}

// Which head of a q|k|v row holds each query, key and value.
static inline int query_head_at(Heads heads, int query) {
  return heads.grouped ? query + 2 * (query / (heads.queries / heads.keys)) : query;
}
static inline int key_head_at(Heads heads, int key) {
  return heads.grouped ? (key + 1) * (heads.queries / heads.keys + 2) - 2 : heads.queries + key;
}
static inline int value_head_at(Heads heads, int key) {
  return key_head_at(heads, key) + (heads.grouped ? 1 : heads.keys);
}

// The first sequence's mask for the last query, which shows all tokens but padding.
static inline const uint8_t* last_mask_row(const Step& step) {
  return step.mask ? step.mask + (step.max_queries - 1) * step.mask_query_stride : nullptr;
}

// A null mask hides nothing.
static inline bool is_hidden(const uint8_t* mask, int64_t stride, Sequence sequence, int token) {
  return mask && !mask[sequence.index * stride + sequence.place_of(token)];
}

static inline float limit_of(const GateOp& op) {
  return op.limit == 0 ? from_bits(0x7F800000) : op.limit;
}

// The query heads of a KV head that see the same blocks, and so can share each read of a key.
static inline int heads_together(const AttentionOp& op) {
  return op.blocks.size && op.blocks.head_step ? 1 : op.heads.queries / op.heads.keys;
}

static inline bool uses_positions(const AttentionOp& op) {
  return op.blocks.size || op.slopes.data;
}

// Whether `head` sees this block of keys from any distance.
static inline bool is_vertical(BlockPattern pattern, int head, int key_block) {
  const int phase = (pattern.first_head + head) * pattern.head_step + 1;
  return (static_cast<uint32_t>(key_block) + phase) % pattern.stride == 0;
}

// Without a bias or groups, the logits rank as the scores do, and do not round into ties.
static inline bool ranks_logits(const Routing& rule) {
  return rule.biases_logits || (!rule.bias.data && rule.open_groups == rule.groups);
}

// A finite stand-in that orders the same way, with NaN on top, so that it reaches the output.
static inline float rank_of(float score) { return score < 3e38f ? larger(score, -3e38f) : 3e38f; }

// The best of `size` ranks from `first` on, or the sum of the two best.
template <class Rank>
static inline float group_rank(Rank rank, int first, int size, bool by_best) {
  float best = -3e38f, second = best;
  for (int i = first; i < first + size; ++i) {
    const float next = rank(i);
    second = larger(second, smaller(best, next));
    best = larger(best, next);
  }
  return by_best ? best : best + second;
}

// A route holds an expert's index as a float. This is a valid one whatever it holds.
static inline int expert_of(const float* routes, int chosen, int choice, int experts) {
  if (!routes) return choice % chosen;
  const float index = routes[static_cast<int64_t>(choice / chosen) * chosen + chosen + choice];
  return index > 0 ? static_cast<int>(smaller(index, static_cast<float>(experts - 1))) : 0;
}

struct Slot {
  int page;
  int slot;
};

// Where a sequence keeps the key that is `stored` places after the layer's first.
static inline Slot slot_of(const int32_t* block_table, int table_width, int page_size, int sequence,
                           int stored) {
  if (!block_table) return {sequence, stored};
  return {block_table[sequence * table_width + stored / page_size], stored % page_size};
}

}  // namespace xpu_llm
