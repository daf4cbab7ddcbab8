// What each instruction set's translation unit exports.
#pragma once

#include "cpu/team.h"
#include "ops.h"

namespace xpu_llm {

// src/xpu_llm/backends/search.py says what this computes.
struct SearchJob {
  const float* weights;     // [rows, groups, group]
  const float* importance;  // [groups, group]
  const float* trials;      // [trial_count, 2]
  const float* levels;
  float* scales;  // [rows, groups]
  float* minimums;
  int64_t rows;
  int32_t groups;
  int32_t group;
  int32_t trial_count;
  int32_t level_count;
  bool has_minimum;
};

// src/xpu_llm/backends/rounding.py says what this computes.
struct RoundingJob {
  const float* weights;  // [rows, blocks, kBlock]
  const float* scales;   // [rows, blocks, trials]
  const float* factors;  // [blocks, kBlock, kBlock], or null
  const float* levels;
  uint8_t* codes;
  uint8_t* best;  // [rows, blocks]
  int64_t rows;
  int32_t blocks;
  int32_t trials;
  int32_t level_count;
  bool is_trellis;
};

// Among the processors with AVX-512.
extern const bool kIsZen4, kIsIntel;

struct Entries {
  void (*run)(const Op* ops, int count, const Step& step, int threads, Extensions extensions);
  void (*search)(const SearchJob& job, int threads);
  void (*round_blocks)(const RoundingJob& job, int threads);
  int64_t op_kinds;
};

extern const Entries portable_entries, avx2_entries, avx_vnni_entries, avx512_vnni_entries,
    neon_dot_entries;

}  // namespace xpu_llm
