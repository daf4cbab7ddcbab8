#include "cpu/dispatch.h"

#include <cstdint>

#ifdef XPU_LLM_AVX2
#ifdef _MSC_VER
#include <intrin.h>
#else
#include <cpuid.h>
#endif
#endif
#if defined(XPU_LLM_EXTENSIONS) && defined(__linux__)
#include <sys/syscall.h>
#include <unistd.h>
#endif
#if defined(XPU_LLM_NEON_DOT) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace xpu_llm {
namespace {

#ifdef XPU_LLM_AVX2
struct CpuId {
  uint32_t eax, ebx, ecx, edx;
};

CpuId cpuid(int leaf, int subleaf = 0) {
  CpuId id{};
#ifdef _MSC_VER
  __cpuidex(reinterpret_cast<int*>(&id), leaf, subleaf);
#else
  __cpuid_count(leaf, subleaf, id.eax, id.ebx, id.ecx, id.edx);
#endif
  return id;
}

// The register files that the operating system saves on a context switch.
uint32_t saved_registers() {
#ifdef _MSC_VER
  return static_cast<uint32_t>(_xgetbv(0));
#else
  uint32_t low, high;
  __asm__("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
  return low;
#endif
}

bool has_all(uint32_t value, uint32_t bits) { return (value & bits) == bits; }

bool has_avx2() {
  constexpr uint32_t kFma = 1 << 12, kOsXsave = 1 << 27, kAvx = 1 << 28, kF16c = 1 << 29;
  constexpr uint32_t kAvx2 = 1 << 5, kYmmState = 0x6;
  return cpuid(0).eax >= 7 && has_all(cpuid(1).ecx, kFma | kOsXsave | kAvx | kF16c) &&
         has_all(saved_registers(), kYmmState) && has_all(cpuid(7).ebx, kAvx2);
}

[[maybe_unused]] bool has_avx_vnni() {
  constexpr uint32_t kAvxVnni = 1 << 4;
  return has_avx2() && cpuid(7).eax >= 1 && has_all(cpuid(7, 1).eax, kAvxVnni);
}

[[maybe_unused]] bool has_avx512_vnni() {
  constexpr uint32_t kF = 1 << 16, kDq = 1 << 17, kBw = 1 << 30, kVl = 1u << 31;
  constexpr uint32_t kVnni = 1 << 11, kZmmState = 0xE0;
  return has_avx2() && has_all(saved_registers(), kZmmState) &&
         has_all(cpuid(7).ebx, kF | kDq | kBw | kVl) && has_all(cpuid(7).ecx, kVnni);
}
#endif

#ifdef XPU_LLM_EXTENSIONS
bool has_avx512_bf16() {
  constexpr uint32_t kBf16 = 1 << 5;
  return has_avx512_vnni() && cpuid(7).eax >= 1 && has_all(cpuid(7, 1).eax, kBf16);
}

bool has_amx() {
  constexpr uint32_t kBf16 = 1 << 22, kTile = 1 << 24, kInt8 = 1 << 25, kTileState = 3 << 17;
  if (!has_avx512_bf16() || !has_all(cpuid(7).edx, kBf16 | kTile | kInt8) ||
      !has_all(saved_registers(), kTileState))
    return false;
#if defined(__linux__)
  // Linux kills a process that uses the tiles without having asked.
  constexpr int kRequestPermission = 0x1023, kTileData = 18;
  return syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#elif defined(_WIN32)
  return true;
#else
  return false;
#endif
}
#endif

#ifdef XPU_LLM_NEON_DOT
bool has_neon_dot() {
#if defined(__linux__)
  constexpr unsigned long kDotProduct = 1 << 20;
  return getauxval(AT_HWCAP) & kDotProduct;
#elif defined(__APPLE__)
  return true;
#else
  return false;
#endif
}
#endif

std::vector<Isa> detect() {
  std::vector<Isa> isas;
#ifdef XPU_LLM_EXTENSIONS
  if (has_amx()) isas.push_back({"amx", avx512_vnni_entries, {true, true}});
  // Without AMX, Intel's bfloat16 products are no faster than its float32 ones.
  if (has_avx512_bf16() && (!kIsIntel || has_amx()))
    isas.push_back({"avx512_bf16", avx512_vnni_entries, {false, true}});
#endif
#ifdef XPU_LLM_AVX512_VNNI
  if (has_avx512_vnni()) isas.push_back({"avx512_vnni", avx512_vnni_entries});
#endif
#ifdef XPU_LLM_AVX_VNNI
  if (has_avx_vnni()) isas.push_back({"avx_vnni", avx_vnni_entries});
#endif
#ifdef XPU_LLM_AVX2
  if (has_avx2()) isas.push_back({"avx2", avx2_entries});
#endif
#ifdef XPU_LLM_NEON_DOT
  if (has_neon_dot()) isas.push_back({"neon_dot", neon_dot_entries});
#endif
  isas.push_back({"portable", portable_entries});
  return isas;
}

}  // namespace

#ifdef XPU_LLM_AVX512_VNNI
// AMD's family 19h, which is a base family of Fh and an extended one of Ah.
const bool kIsZen4 = (cpuid(1).eax & 0x0FF00F00) == 0x00A00F00;
// The "Genu" of "GenuineIntel".
const bool kIsIntel = cpuid(0).ebx == 0x756E6547;
#endif

const std::vector<Isa>& supported_isas() {
  static const std::vector<Isa> isas = detect();
  return isas;
}

}  // namespace xpu_llm
