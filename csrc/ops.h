// What both native backends receive. src/xpu_llm/backends/structs.py mirrors these structs, and
// Python has checked every size.
#pragma once

#include <cstdint>
#include <type_traits>

namespace xpu_llm {

// A quantized weight is made of tiles of 16 output rows by 32 inputs: docs/checkpoint-format.md.
constexpr int kTileRows = 16;
constexpr int kBlock = 32;
constexpr int kMaxSegments = 3;
constexpr int kMaxBuffers = 64;
constexpr int kMaxTaps = 8;
constexpr int kMaxHeadDim = 512;
constexpr int kMaxLatentKey = 1024;

// Each quantized format's name, and the arguments of its Tile in tiles.h.
#define XPU_LLM_GEMM_FORMATS(ROW)                           \
  ROW(sym_int4, 4, scalings::Symmetric)                     \
  ROW(sym_int8, 8, scalings::Symmetric)                     \
  ROW(asym_int4, 4, scalings::Affine)                       \
  ROW(zp_int4, 4, scalings::ZeroPoint)                      \
  ROW(nf4, 4, scalings::Symmetric, Nf4)                     \
  ROW(fp4, 4, scalings::Symmetric, Fp4)                     \
  ROW(iq4_nl, 4, scalings::Symmetric, Iq4Nl)                \
  ROW(q4_k, 4, scalings::SuperBlockAffine)                  \
  ROW(sym_int5, 5, scalings::Symmetric)                     \
  ROW(asym_int5, 5, scalings::Affine)                       \
  ROW(q5_k, 5, scalings::SuperBlockAffine)                  \
  ROW(q6_k, 6, scalings::SuperBlockSymmetric<2>)            \
  ROW(fp8_e4m3, 8, scalings::Wide, E4m3)                    \
  ROW(fp8_e5m2, 8, scalings::Wide, E5m2)                    \
  ROW(zp_int4_g64, 4, scalings::GroupZeroPoint<2>)          \
  ROW(zp_int4_g128, 4, scalings::GroupZeroPoint<4>)         \
  ROW(mxfp4, 4, scalings::PowerOfTwo, Fp4)                  \
  ROW(nvfp4, 4, scalings::Fp8Scales, Fp4)                   \
  ROW(q2_k, 2, scalings::HalfBlockAffine)                   \
  ROW(q3_k, 3, scalings::SuperBlockSymmetric<2>)            \
  ROW(iq4_xs, 4, scalings::SuperBlockSymmetric<1>, Iq4Nl)   \
  ROW(iq2_xxs, 2, scalings::StepInSigns<8>, Iq2Xxs)         \
  ROW(iq2_xs, 2, scalings::StepNibbles<8, 2, false>, Iq2Xs) \
  ROW(iq2_s, 2, scalings::StepNibbles<8, 2, true>, Iq2S)    \
  ROW(iq3_xxs, 3, scalings::StepInSigns<4>, Iq3Xxs)         \
  ROW(iq3_s, 3, scalings::StepNibbles<1, 1, true>, Iq3S)    \
  ROW(rot_tcq2, 2, scalings::RotatedNibbles, Tcq2)          \
  ROW(rot_tcq3, 3, scalings::RotatedNibbles, Tcq3)          \
  ROW(rot_int4, 4, scalings::RotatedBytes)                  \
  ROW(rot_int5, 5, scalings::RotatedBytes)                  \
  ROW(rot_int6, 6, scalings::RotatedBytes)
// With those that have no kernel for XMX.
#define XPU_LLM_TILE_FORMATS(ROW) \
  XPU_LLM_GEMM_FORMATS(ROW)       \
  ROW(nf4_g64, 4, scalings::Absmax, Nf4Fractions)

#define XPU_LLM_FORMAT_NAME(name, ...) name,
enum class Format : int32_t { f32, f16, bf16, XPU_LLM_TILE_FORMATS(XPU_LLM_FORMAT_NAME) };
#undef XPU_LLM_FORMAT_NAME

constexpr bool is_rotated(Format format) {
  return Format::rot_tcq2 <= format && format <= Format::rot_int6;
}

enum class DType : int32_t { f32, f16, bf16, e4m3, e5m2, int8 };

// A parameter in the model's own dtype. `data` is null when there is none.
struct Vector {
  const void* data;
  DType dtype;
};

struct Segment {
  const void* data;
  const float* column_scale;
  const int32_t* permutation;
  Vector bias;
  Format format;
  int32_t rows;
  int32_t transposed;  // floats only
};

struct Stack {
  Segment first;
  int64_t data_stride;          // in bytes
  int64_t column_scale_stride;  // in floats
  int32_t count;
  int32_t columns;
};

// An index into Step::buffers, and the length of that buffer's rows.
struct Buffer {
  int32_t index;
  int32_t width;
};

#include "op_structs.h"

#define XPU_LLM_OP_NAME(name, Type) name,
enum class OpKind : int32_t { XPU_LLM_OPS(XPU_LLM_OP_NAME) };
#undef XPU_LLM_OP_NAME

struct Op {
  OpKind kind;
  union {
#define XPU_LLM_OP_FIELD(name, Type) Type name;
    XPU_LLM_OPS(XPU_LLM_OP_FIELD)
#undef XPU_LLM_OP_FIELD
  };
};

// Python sends a backend only the ops that it has kernels for.
template <class Body>
static inline void visit(const Op& op, Body body) {
  switch (op.kind) {
#define XPU_LLM_OP_CASE(name, Type)                                      \
  case OpKind::name:                                                     \
    if constexpr (std::is_invocable_v<Body, const Type&>) body(op.name); \
    return;
    XPU_LLM_OPS(XPU_LLM_OP_CASE)
#undef XPU_LLM_OP_CASE
  }
}

// A bit for each kind of op that `Kernels` can be called with.
template <class Kernels>
constexpr int64_t kOpKindsOf =
#define XPU_LLM_OP_BIT(name, Type) \
  int64_t{std::is_invocable_v<Kernels, const Type&>} << static_cast<int>(OpKind::name) |
    XPU_LLM_OPS(XPU_LLM_OP_BIT) 0;
#undef XPU_LLM_OP_BIT

// In elements.
struct Strides {
  int64_t page;
  int64_t head;
  int64_t slot;
};

// Keys or values, as [page, head, slot, dim]. Scales are [page, head, slot], for 8-bit codes only.
struct Pages {
  void* data;
  float* scales;
  Strides strides;
  Strides scale_strides;
};

// A recurrent block's state. A convolution alone has no matrices.
struct Recurrent {
  void* inputs;     // [slot, channel, input_count]: the convolution's last, oldest first
  float* matrices;  // [slot, head, row, column]
  float* history;   // [history_length, slot, ...]: those before each of a sequence's last tokens
  DType dtype;      // of the inputs
  int32_t input_count;
  int32_t history_length;
  int32_t slots;
};

struct KvLayer {
  Pages keys;
  Pages values;
  // [head, dim] each, or both null. The pages then hold (key - center) / spread.
  const float* key_centers;
  const float* key_spreads;
  Recurrent recurrent;
  DType dtype;
  int32_t page_count;
  int32_t page_size;
  int32_t first;  // the sequence index that slot 0 holds: a sliding layer has dropped those before
};

// Everything that changes from call to call.
struct Step {
  float* buffers[kMaxBuffers];
  const KvLayer* layers;
  int64_t* ids;
  const int64_t* positions;      // [tokens, position_axes]; null: its index in its sequence
  const int32_t* starts;         // [sequences + 1]; null: each sequence has max_queries tokens
  const int32_t* lengths;        // [sequences]; null: each sequence has max_length keys
  const int32_t* block_table;    // [sequences, table_width]; null: sequence s is page s
  const int32_t* slots;          // [sequences]; null: sequence s has slot s of recurrent state
  const uint8_t* mask;           // [sequence, query, key]; null: no key is hidden
  const int32_t* key_positions;  // [sequences, max_length]; null: a key's index in its sequence
  int64_t* bad_id;               // SYCL only: host memory, for a flag and then the id
  float* workspace;              // SYCL only
  int64_t workspace_floats;
  int64_t mask_sequence_stride;
  int64_t mask_query_stride;  // 0: one row serves all of a sequence's queries
  int32_t table_width;
  int32_t position_axes;
  int32_t tokens;
  int32_t sequences;
  int32_t max_queries;
  int32_t max_length;
};

// Python compares this with its mirror's, so that a stale build is an error and not a crash.
constexpr int64_t kLayoutSignature = kSchemaHash << 32 | sizeof(Step) << 16 | sizeof(KvLayer);

}  // namespace xpu_llm
