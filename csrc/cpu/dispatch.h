// The kernels are compiled once for each instruction set, and chosen at run time.
#pragma once

#include <vector>

#include "cpu/entry.h"

namespace xpu_llm {

struct Isa {
  const char* name;
  Entries entries;
};

// What this processor can run, fastest first.
const std::vector<Isa>& supported_isas();

}  // namespace xpu_llm
