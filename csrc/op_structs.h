// Written by scripts/write_op_structs.py from src/xpu_llm/backends/ops.py, which says what each op
// computes. A field that is None there is all zeros here. ops.h includes this in its namespace.
// clang-format off
#pragma once

constexpr int64_t kSchemaHash = 1133507358;

enum class Activation : int32_t { none, silu, gelu, gelu_tanh, relu, relu2, sigmoid, quick_gelu };

enum class Combine : int32_t { store, add, multiply };

enum class NormKind : int32_t { none, rms, layer };

enum class Precision : int32_t { float32, float16, bfloat16 };

enum class Scoring : int32_t { softmax, sigmoid };

struct SamplingSettings {
  float temperature;
  float top_k;
  float top_p;
  float min_p;
  float repetition_penalty;
  float frequency_penalty;
  float presence_penalty;
  float low_seed;
  float high_seed;
  float draws;
};

struct Norm {
  NormKind kind;
  float eps;
  Vector weight;
  Vector bias;
  float weight_offset;
};

struct Heads {
  int32_t queries;
  int32_t keys;
  int32_t dim;
  int32_t grouped;
};

struct Routing {
  int32_t chosen;
  Scoring scoring;
  int32_t normalizes;
  float scale;
  Vector bias;
  int32_t groups;
  int32_t open_groups;
  int32_t groups_rank_by_best;
  int32_t biases_logits;
  Vector expert_scales;
};

struct BlockPattern {
  int32_t size;
  int32_t local;
  int32_t stride;
  int32_t head_step;
  int32_t first_head;
};

struct LatentHeads {
  int32_t queries;
  int32_t latent_dim;
  int32_t rope_dim;
};

struct DeltaHeads {
  int32_t keys;
  int32_t values;
  int32_t key_dim;
  int32_t value_dim;
};

struct ScanHeads {
  int32_t count;
  int32_t groups;
  int32_t dim;
  int32_t state_dim;
};

struct EmbedOp {
  Segment table;
  Buffer output;
};

struct RopeTableOp {
  Vector frequencies;
  float scale;
  Buffer output;
  const int32_t* axes;
};

struct NormalizeOp {
  Norm norm;
  Buffer input;
  Buffer output;
  int32_t adds;
  float scale;
  int32_t groups;
  int32_t groups_share_norm;
  int32_t first_column;
  int32_t group_width;
};

struct LinearOp {
  Segment segments[kMaxSegments];
  Buffer input;
  Buffer output;
  Norm norm;
  Activation activation;
  int32_t gated;
  Combine combine;
  float scale;
  int32_t first_column;
  int32_t segment_count;
};

struct GateOp {
  Buffer input;
  Buffer output;
  Activation activation;
  int32_t groups;
  int32_t interleaved;
  float limit;
  float up_offset;
};

struct GatherOp {
  Buffer input;
  Buffer output;
  const int32_t* starts;
  Activation activation;
  Combine combine;
  int32_t broadcasts;
  int32_t run;
};

struct ScaleOp {
  Buffer output;
  Vector factors;
  float scale;
  int32_t run;
};

struct RouteOp {
  Buffer logits;
  Buffer output;
  Routing routing;
};

struct ExpertLinearOp {
  Stack experts;
  Buffer input;
  Buffer routes;
  Buffer output;
  int32_t chosen;
};

struct MixOp {
  Buffer input;
  Buffer weights;
  Buffer output;
  int32_t adds;
  float scale;
};

struct RopeAppendOp {
  Buffer qkv;
  Buffer angles;
  Heads heads;
  int32_t layer;
  int32_t interleaved;
  Norm query_norm;
  Norm key_norm;
  Buffer query_scales;
};

struct RotateOp {
  Buffer output;
  Buffer angles;
  int32_t count;
  int32_t dim;
  int32_t skipped;
  int32_t interleaved;
  int32_t separates;
  Norm norm;
};

struct AttentionOp {
  Buffer queries;
  Buffer output;
  Heads heads;
  int32_t layer;
  float scale;
  int32_t window;
  int32_t causal;
  float softcap;
  Vector sinks;
  Vector slopes;
  BlockPattern blocks;
};

struct LatentAppendOp {
  Buffer input;
  LatentHeads heads;
  int32_t layer;
};

struct LatentAttentionOp {
  Buffer absorbed;
  Buffer queries;
  Buffer output;
  LatentHeads heads;
  int32_t layer;
  float scale;
  Buffer query_scales;
};

struct CausalConvOp {
  Buffer input;
  Buffer output;
  Vector weight;
  int32_t layer;
  Activation activation;
  Vector bias;
  int32_t first_column;
  int32_t taps;
};

struct DeltaRuleOp {
  Buffer qkv;
  Buffer gates;
  Buffer output;
  DeltaHeads heads;
  Vector a_log;
  Vector dt_bias;
  int32_t layer;
  float beta_scale;
  float lowest_decay;
  int32_t decays_rows;
};

struct SelectiveScanOp {
  Buffer xbc;
  Buffer steps;
  Buffer output;
  ScanHeads heads;
  Vector a_log;
  Vector dt_bias;
  Vector skip;
  int32_t layer;
};

struct SampleOp {
  Buffer logits;
  Buffer settings;
  Buffer output;
  Buffer counts;
  Buffer mask;
  Precision precision;
};

#define XPU_LLM_OPS(ROW) \
  ROW(Embed, EmbedOp) \
  ROW(RopeTable, RopeTableOp) \
  ROW(Normalize, NormalizeOp) \
  ROW(Linear, LinearOp) \
  ROW(Gate, GateOp) \
  ROW(Gather, GatherOp) \
  ROW(Scale, ScaleOp) \
  ROW(Route, RouteOp) \
  ROW(ExpertLinear, ExpertLinearOp) \
  ROW(Mix, MixOp) \
  ROW(RopeAppend, RopeAppendOp) \
  ROW(Rotate, RotateOp) \
  ROW(Attention, AttentionOp) \
  ROW(LatentAppend, LatentAppendOp) \
  ROW(LatentAttention, LatentAttentionOp) \
  ROW(CausalConv, CausalConvOp) \
  ROW(DeltaRule, DeltaRuleOp) \
  ROW(SelectiveScan, SelectiveScanOp) \
  ROW(Sample, SampleOp)
