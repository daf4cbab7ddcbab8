#pragma once

#include <atomic>
#include <cstdint>

namespace emulated {

// How many ran of AMX int8, AMX bf16 and AVX-512 BF16.
inline std::atomic<int64_t> products[3];

}  // namespace emulated
