// The ops as both native backends receive them. src/xpu_llm/backends/structs.py mirrors these
// structs, and ops.py beside it says what each op computes. Python has checked every size.
#pragma once

#include <cstdint>

namespace xpu_llm {

// A quantized weight is made of tiles of 16 output rows by 32 inputs: docs/checkpoint-format.md.
constexpr int kTileRows = 16;
constexpr int kBlock = 32;
constexpr int kMaxSegments = 3;
constexpr int kMaxBuffers = 32;

// Each quantized format's name, and the arguments of its Tile in tiles.h.
#define XPU_LLM_TILE_FORMATS(ROW)           \
  ROW(sym_int4, 4, Scaling::symmetric)      \
  ROW(sym_int8, 8, Scaling::symmetric)      \
  ROW(asym_int4, 4, Scaling::affine)        \
  ROW(zp_int4, 4, Scaling::zero_point)      \
  ROW(nf4, 4, Scaling::symmetric, Nf4)      \
  ROW(fp4, 4, Scaling::symmetric, Fp4)      \
  ROW(iq4_nl, 4, Scaling::symmetric, Iq4Nl) \
  ROW(q4_k, 4, Scaling::super_affine)       \
  ROW(sym_int5, 5, Scaling::symmetric)      \
  ROW(asym_int5, 5, Scaling::affine)        \
  ROW(q5_k, 5, Scaling::super_affine)       \
  ROW(q6_k, 6, Scaling::super_symmetric)    \
  ROW(fp8_e4m3, 8, Scaling::wide, E4m3)     \
  ROW(fp8_e5m2, 8, Scaling::wide, E5m2)

#define XPU_LLM_FORMAT_NAME(name, ...) name,
enum class Format : int32_t { f32, f16, bf16, XPU_LLM_TILE_FORMATS(XPU_LLM_FORMAT_NAME) };
#undef XPU_LLM_FORMAT_NAME

enum class DType : int32_t { f32, f16, bf16, e4m3, e5m2, int8 };
enum class NormKind : int32_t { none, rms, layer };
enum class Activation : int32_t { none, silu, gelu, gelu_tanh, relu, relu2, sigmoid, quick_gelu };
enum class Combine : int32_t { store, add, multiply };
enum class Scoring : int32_t { softmax, sigmoid };

// A 1-D parameter in the model's own dtype. `data` is null when there is none.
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

struct Norm {
  Vector weight;
  Vector bias;
  NormKind kind;
  float eps;
  float weight_offset;
};

struct Heads {
  int32_t queries;
  int32_t keys;
  int32_t dim;
  int32_t grouped;
};

// An index into Step::buffers, and the length of that buffer's rows.
struct Buffer {
  int32_t index;
  int32_t width;
};

struct EmbedOp {
  Segment table;
  Buffer output;
};

struct RopeTableOp {
  Vector frequencies;
  Buffer output;
  float scale;
};

struct NormOp {
  Norm norm;
  Buffer input;
  Buffer output;
  int32_t first_column;
  int32_t groups;
  int32_t group_width;
  int32_t adds;
  float scale;
};

struct LinearOp {
  Segment segments[kMaxSegments];
  Norm norm;
  Buffer input;
  Buffer output;
  int32_t segment_count;
  int32_t gated;
  Activation activation;
  Combine combine;
  float scale;
  int32_t first_column;  // of the output
};

struct GateOp {
  Buffer input;  // as wide as the output: gates without ups
  Buffer output;
  Activation activation;
  int32_t groups;
  int32_t interleaved;
  float limit;  // infinity: none
  float up_offset;
};

struct RouteOp {
  Vector bias;
  Buffer logits;
  Buffer output;
  Scoring scoring;
  int32_t groups;  // 16 at most
  int32_t open_groups;
  int32_t normalizes;
  float scale;
};

struct ExpertLinearOp {
  Segment first_expert;
  int64_t data_stride;          // in bytes
  int64_t column_scale_stride;  // in floats
  Buffer input;
  Buffer routes;
  Buffer output;
  int32_t experts;
  int32_t columns;
};

struct MixOp {
  Buffer input;
  Buffer weights;
  Buffer output;
  int32_t adds;
  float scale;
};

struct RopeAppendOp {
  Norm query_norm;
  Norm key_norm;
  Buffer qkv;
  Buffer angles;        // width 0: no rotation
  Buffer query_scales;  // width 0: none
  Heads heads;
  int32_t layer;
  int32_t interleaved;
};

struct BlockPattern {
  int32_t size;  // 0: dense
  int32_t local;
  int32_t stride;
  int32_t head_step;
  int32_t first_head;
};

struct AttentionOp {
  Vector sinks;
  Vector slopes;
  Buffer queries;
  Buffer output;
  Heads heads;
  BlockPattern blocks;
  int32_t layer;
  int32_t window;  // 0: unlimited
  int32_t causal;
  float scale;
  float softcap;  // 0: none
};

#define XPU_LLM_OPS(ROW)             \
  ROW(embed, EmbedOp)                \
  ROW(rope_table, RopeTableOp)       \
  ROW(norm, NormOp)                  \
  ROW(linear, LinearOp)              \
  ROW(rope_append, RopeAppendOp)     \
  ROW(attention, AttentionOp)        \
  ROW(gate, GateOp)                  \
  ROW(route, RouteOp)                \
  ROW(expert_linear, ExpertLinearOp) \
  ROW(mix, MixOp)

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

template <class Body>
static inline void visit(const Op& op, Body body) {
  switch (op.kind) {
#define XPU_LLM_OP_CASE(name, Type) \
  case OpKind::name:                \
    return body(op.name);
    XPU_LLM_OPS(XPU_LLM_OP_CASE)
#undef XPU_LLM_OP_CASE
  }
}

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

struct KvLayer {
  Pages keys;
  Pages values;
  // [head, dim] each, or both null. The pages then hold (key - center) / spread.
  const float* key_centers;
  const float* key_spreads;
  DType dtype;
  int32_t page_count;
  int32_t page_size;
  int32_t first;  // the sequence index that slot 0 holds: a sliding layer has dropped those before
};

// Everything that changes from call to call.
struct Step {
  float* buffers[kMaxBuffers];
  const KvLayer* layers;
  const int64_t* ids;
  const int64_t* positions;      // null: a token's index in its sequence
  const int32_t* starts;         // [sequences + 1]; null: each sequence has max_queries tokens
  const int32_t* lengths;        // [sequences]; null: each sequence has max_length keys
  const int32_t* block_table;    // [sequences, table_width]; null: sequence s is page s
  const uint8_t* mask;           // [sequence, query, key]; null: no key is hidden
  const int32_t* key_positions;  // [sequences, max_length]; null: a key's index in its sequence
  int64_t* bad_id;               // SYCL only: host memory, for a flag and then the id
  float* workspace;              // SYCL only
  int64_t workspace_floats;
  int64_t mask_sequence_stride;
  int64_t mask_query_stride;  // 0: one row serves all of a sequence's queries
  int32_t table_width;
  int32_t tokens;
  int32_t sequences;
  int32_t max_queries;
  int32_t max_length;
};

// Python compares this with its mirror's, so that a stale build is an error and not a crash.
constexpr int64_t kLayoutRevision = 1;  // for a change that leaves the sizes as they were
constexpr int64_t kLayoutSignature =
    kLayoutRevision << 48 | sizeof(Op) << 32 | sizeof(Step) << 16 | sizeof(KvLayer);

}  // namespace xpu_llm
