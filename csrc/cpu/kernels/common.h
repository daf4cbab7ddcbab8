// Helpers over the vector operations, which an instruction set's header has declared by now.
#pragma once

#include <math.h>

#include <cstring>
#include <type_traits>
#include <utility>

#include "cpu/team.h"
#include "tiles.h"

#ifdef __GNUC__
#define XPU_LLM_INLINE_LAMBDA __attribute__((always_inline))
#else
#define XPU_LLM_INLINE_LAMBDA
#endif

namespace xpu_llm {
namespace {

constexpr int kLanes = 16;

#ifdef XPU_LLM_WITH_EXTENSIONS
constexpr bool kHasExtensions = true;
#else
constexpr bool kHasExtensions = false;
#endif
// From here on, Extensions pay. Checking drafts takes fewer.
constexpr int kManyTokens = 16;

// What load() divides a T by.
template <class T>
constexpr float kGain = std::is_same_v<T, E4m3> ? kE4m3Gain : 1.0f;

template <class T>
struct Matrix {
  T* data;
  int64_t stride;

  T* row(int64_t index) const { return data + index * stride; }
  Matrix at(int64_t first_row, int64_t first_column) const {
    return {row(first_row) + first_column, stride};
  }
  operator Matrix<const T>() const { return {data, stride}; }
};

template <class T>
struct Tag {
  using Type = T;
};

template <class Body>
XPU_LLM_INLINE void with_dtype(DType dtype, Body body) {
  switch (dtype) {
    case DType::f32:
      return body(Tag<float>{});
    case DType::f16:
      return body(Tag<Half>{});
    case DType::bf16:
      return body(Tag<Bf16>{});
    case DType::e4m3:
      return body(Tag<E4m3>{});
    case DType::e5m2:
      return body(Tag<E5m2>{});
    case DType::int8:
      return body(Tag<int8_t>{});
  }
}

// Calls `floats` with a float format's element type, or `tiles` with a quantized one's tile type.
template <class FloatBody, class TileBody>
XPU_LLM_INLINE void with_format(Format format, FloatBody floats, TileBody tiles) {
  switch (format) {
    case Format::f32:
      return floats(Tag<float>{});
    case Format::f16:
      return floats(Tag<Half>{});
    case Format::bf16:
      return floats(Tag<Bf16>{});
#define XPU_LLM_CASE(name, ...) \
  case Format::name:            \
    return tiles(Tag<Tile<__VA_ARGS__>>{});
      XPU_LLM_TILE_FORMATS(XPU_LLM_CASE)
#undef XPU_LLM_CASE
  }
}

// Calls body with `count`, from 1 to Most, as a compile-time constant.
template <int Most, class Body>
XPU_LLM_INLINE void with_count(int count, Body body) {
  if constexpr (Most > 1) {
    if (count < Most) return with_count<Most - 1>(count, body);
  }
  body(std::integral_constant<int, Most>{});
}

template <int Columns, class Body, int... Cell>
XPU_LLM_INLINE void each_cell(Body body, std::integer_sequence<int, Cell...>) {
  (body(Cell / Columns, Cell % Columns), ...);
}

// Calls body(row, column). GCC unrolls a loop with a long body too late to keep arrays in
// registers.
template <int Rows, int Columns, class Body>
XPU_LLM_INLINE void each_cell(Body body) {
  each_cell<Columns>(body, std::make_integer_sequence<int, Rows * Columns>{});
}

// Calls body(first, size) for groups of up to Most that cover `count`; size is a constant.
template <int Most, class Body>
XPU_LLM_INLINE void in_groups(int count, Body body) {
  for (int first = 0, most = Most; first < count; first += most) {
    // Two middling groups are quicker than a full one and a small one.
    if (count - first > Most && count - first < 2 * Most) most = (count - first + 1) / 2;
    with_count<Most>(smaller(most, count - first), [&](auto size) { body(first, size); });
  }
}

template <class T>
XPU_LLM_NOINLINE Floats load_few(const T* from, int count) {
  T padded[kLanes] = {};
  if (count > 0) std::memcpy(padded, from, count * sizeof(T));
  return load(padded);
}

// The lanes from `count` on are zero, and their memory is not read.
template <class T>
XPU_LLM_INLINE Floats load_up_to(const T* from, int count) {
  return count >= kLanes ? load(from) : load_few(from, count);
}

XPU_LLM_INLINE void store_up_to(float* to, Floats a, int count) {
  if (count >= kLanes) return store(to, a);
  float all[kLanes];
  store(all, a);
  std::memcpy(to, all, count * sizeof(float));
}

XPU_LLM_INLINE Floats load_up_to(Vector vector, int first, int count) {
  if (vector.dtype == DType::bf16)
    return load_up_to(static_cast<const Bf16*>(vector.data) + first, count);
  if (vector.dtype == DType::f16)
    return load_up_to(static_cast<const Half*>(vector.data) + first, count);
  return load_up_to(static_cast<const float*>(vector.data) + first, count);
}

XPU_LLM_INLINE float element(Vector vector, int index) {
  if (vector.dtype == DType::bf16) return to_float(static_cast<const Bf16*>(vector.data)[index]);
  if (vector.dtype == DType::f16) return to_float(static_cast<const Half*>(vector.data)[index]);
  return static_cast<const float*>(vector.data)[index];
}

XPU_LLM_INLINE float softplus(float x) { return x > 20 ? x : log1pf(expf(x)); }

XPU_LLM_INLINE Floats lane_indices() {
  static constexpr float kIndices[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load(kIndices);
}

// Prefetching past the end of an array is harmless, but making such a pointer is not allowed.
XPU_LLM_INLINE void prefetch(const void* base, size_t offset) {
  XPU_LLM_PREFETCH(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(base) + offset));
}

// Into the second-level cache only, for what is not needed at once.
XPU_LLM_INLINE void prefetch_far(const void* base, size_t offset) {
  XPU_LLM_PREFETCH_FAR(reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(base) + offset));
}

XPU_LLM_INLINE void prefetch_floats(const float* base, size_t first, int count) {
  for (int i = 0; i < count; i += kLanes) prefetch_far(base, (first + i) * sizeof(float));
}

XPU_LLM_INLINE float* row_of(const Step& step, Buffer buffer, int64_t token) {
  return step.buffers[buffer.index] + token * buffer.width;
}

XPU_LLM_INLINE int64_t offset_of(Strides strides, Slot at, int head) {
  return at.page * strides.page + head * strides.head + at.slot * strides.slot;
}

}  // namespace
}  // namespace xpu_llm
