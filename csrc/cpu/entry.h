// What each instruction set's translation unit exports.
#pragma once

#include "ops.h"

namespace xpu_llm {

using RunOps = void(const Op* ops, int count, const Step& step, int threads);

RunOps run_portable, run_avx2, run_avx_vnni, run_avx512_vnni, run_neon_dot;

}  // namespace xpu_llm
