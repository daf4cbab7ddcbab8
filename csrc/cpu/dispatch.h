// The kernels are compiled once for each instruction set, and chosen at run time.
#pragma once

#include <vector>

#include "cpu/entry.h"

namespace xpu_llm {

struct Isa {
  const char* name;
  Entries entries;
  Extensions extensions = {};

  void run(const Op* ops, int count, const Step& step, int threads, bool is_bf16_model) const {
    entries.run(ops, count, step, threads, {extensions.amx, extensions.bf16 && is_bf16_model});
  }
};

// What this processor can run, fastest first.
const std::vector<Isa>& supported_isas();

}  // namespace xpu_llm
