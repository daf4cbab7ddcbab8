// Where a format keeps its scales. src/xpu_llm/quant/scalings.py says what each one computes, and
// tiles.h what a Reader is.
#pragma once

#include "compiler.h"
#include "scalars.h"

namespace xpu_llm {

constexpr int kWordRun = kTileRows * 4;
constexpr int kHalfRun = kTileRows * 2;

// A block of a row of tiles, and its place in the span of its header.
template <class Reader>
struct BlockPlace {
  Reader header, block;
  unsigned index;

  // A word whose low byte is byte `i` of the header's words from `at` on.
  XPU_LLM_INLINE auto from_byte(int at, unsigned i) const {
    return header.word(at + i / 4 * kWordRun) >> 8 * (i % 4);
  }
};

namespace scalings {

// A span is a header and then up to kSpan blocks. A GPU's steps need that to be 1, 4 or 8.
// Each of a block's kParts has a scale, and perhaps a minimum: `kMinimumSign * minimum()`.
// Both functions get the part, and where the block's codes end.
template <int Span, int HeaderBytes, int TrailerBytes, int Parts = 1, int MinimumSign = 0>
struct Layout {
  static constexpr int kSpan = Span, kHeaderBytes = HeaderBytes, kTrailerBytes = TrailerBytes;
  static constexpr int kParts = Parts;
  static constexpr float kMinimumSign = MinimumSign;
  static constexpr bool kIsRotated = false;
};

#define XPU_LLM_TERM(name)                                                     \
  template <class R>                                                           \
  static XPU_LLM_INLINE auto name(BlockPlace<R> at, [[maybe_unused]] int part, \
                                  [[maybe_unused]] int end)

struct Symmetric : Layout<1, 0, kHalfRun> {
  XPU_LLM_TERM(scale) { return at.block.half(end); }
};

struct Affine : Layout<1, 0, 2 * kHalfRun, 1, 1> {
  XPU_LLM_TERM(scale) { return at.block.half(end); }
  XPU_LLM_TERM(minimum) { return at.block.half(end + kHalfRun); }
};

struct ZeroPoint : Layout<8, kWordRun, kHalfRun, 1, -1> {
  XPU_LLM_TERM(scale) { return at.block.half(end); }
  XPU_LLM_TERM(minimum) {
    return at.block.half(end) * R::number((at.header.word(0) >> 4 * at.index) & 15u, 0);
  }
};

template <int Blocks>
struct GroupZeroPoint : Layout<8, (8 / Blocks + 1) * kHalfRun, 0, 1, -1> {
  XPU_LLM_TERM(scale) { return at.header.half(at.index / Blocks * kHalfRun); }
  XPU_LLM_TERM(minimum) {
    const auto zeros = at.header.short_word(8 / Blocks * kHalfRun);
    return scale(at, part, end) * R::number((zeros >> 4 * (at.index / Blocks)) & 15u, 0);
  }
};

struct SuperBlockAffine : Layout<8, 2 * kHalfRun + 3 * kWordRun, 0, 1, -1> {
  XPU_LLM_TERM(scale) {
    return at.header.half(0) * R::number(at.from_byte(2 * kHalfRun, at.index) & 63u, 0);
  }
  XPU_LLM_TERM(minimum) {
    const auto low = (at.header.word(2 * kHalfRun + 2 * kWordRun) >> 4 * at.index) & 15u;
    const auto high = (at.from_byte(2 * kHalfRun, at.index) >> 2) & 48u;
    return at.header.half(kHalfRun) * R::number(low | high, 0);
  }
};

struct HalfBlockAffine : Layout<8, 2 * kHalfRun + 4 * kWordRun, 0, 2, -1> {
  XPU_LLM_TERM(scale) {
    const auto steps = at.from_byte(2 * kHalfRun, 2 * at.index) >> 8 * part;
    return at.header.half(0) * R::number(steps & 15u, 0);
  }
  XPU_LLM_TERM(minimum) {
    const auto steps = at.from_byte(2 * kHalfRun, 2 * at.index) >> (8 * part + 4);
    return at.header.half(kHalfRun) * R::number(steps & 15u, 0);
  }
};

template <int Parts>
struct SuperBlockSymmetric : Layout<8, kHalfRun + 2 * Parts * kWordRun, 0, Parts> {
  XPU_LLM_TERM(scale) {
    const auto steps = at.from_byte(kHalfRun, Parts * at.index + part) & 255u;
    return at.header.half(0) * R::number(steps, -128);
  }
};

struct Wide : Layout<4, kWordRun, 0> {
  XPU_LLM_TERM(scale) { return at.header.single(0); }
};

struct Absmax : Layout<4, 2 * kHalfRun, 0> {
  XPU_LLM_TERM(absmax) { return at.header.half(at.index / 2 * kHalfRun); }
  // For levels in 127ths.
  XPU_LLM_TERM(scale) { return absmax(at, part, end) * R::constant(1.0f / 127); }
};

struct PowerOfTwo : Layout<4, kWordRun, 0> {
  XPU_LLM_TERM(scale) {
    return R::with_bits((at.from_byte(0, at.index) & 255u) << 23, 0) * R::constant(0.5f);
  }
};

struct Fp8Scales : Layout<4, 2 * kWordRun, 0, 2> {
  XPU_LLM_TERM(scale) {
    // Half of the value, if it is normal. If not, the other term is smaller and right, and no
    // float32 is ever subnormal, which is slow.
    const auto code = at.from_byte(0, 2 * at.index) << (20 - 8 * part);
    const auto normal = R::with_bits(code & 127u << 20, 119 << 23);
    return R::least(normal, normal + normal - R::constant(1.0f / 128));
  }
};

// Grids have odd steps, from a nibble. This one is the top of the block's last word.
template <int Divisor>
struct StepInSigns : Layout<8, kHalfRun, 0> {
  XPU_LLM_TERM(scale) {
    const auto step = R::number((at.block.word(end - kWordRun) >> 27) & 30u, 1);
    return at.header.half(0) * R::constant(1.0f / Divisor) * step;
  }
};

// These are in the header, which may end with a byte for each block's indices.
template <int Divisor, int Parts, bool HasBytes>
struct StepNibbles : Layout<8, kHalfRun + (Parts + 2 * HasBytes) * kWordRun, 0, Parts> {
  XPU_LLM_TERM(scale) {
    const unsigned i = Parts * at.index + part;
    const auto nibble = (at.header.word(kHalfRun + i / 8 * kWordRun) >> 4 * (i % 8)) & 15u;
    return at.header.half(0) * R::constant(1.0f / Divisor) * R::number(nibble << 1, 1);
  }
};

// Blocks are stored after the rotation of rotation.h.
template <class Scaling>
struct Rotated : Scaling {
  static constexpr bool kIsRotated = true;
};
using RotatedNibbles = Rotated<StepNibbles<1, 1, false>>;
using RotatedBytes = Rotated<SuperBlockSymmetric<1>>;

#undef XPU_LLM_TERM

}  // namespace scalings
}  // namespace xpu_llm
