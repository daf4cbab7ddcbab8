// What each instruction set's translation unit exports.
#pragma once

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

// Among the processors with AVX-512.
extern const bool kIsZen4, kIsIntel;

struct Entries {
  void (*run)(const Op* ops, int count, const Step& step, int threads);
  void (*search)(const SearchJob& job, int threads);
  int64_t op_kinds;
};

extern const Entries portable_entries, avx2_entries, avx_vnni_entries, avx512_vnni_entries,
    neon_dot_entries;

}  // namespace xpu_llm
