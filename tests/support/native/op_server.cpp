// Runs the CPU kernels for tests/check_cpu_builds.py, in a process that may be sanitized or
// emulated. It prints its instruction sets, and then answers requests of five 64-bit words.
#include <cstdio>
#include <cstdlib>

#include "cpu/dispatch.h"
#include "emulated_counts.h"

#ifdef _WIN32
#include <fcntl.h>
#include <io.h>

#include "cpu/intel_openmp.h"
#endif

using namespace xpu_llm;

enum Request : int64_t { kAllocate, kWrite, kRead, kRelease, kRun, kRunInBf16, kCount };
constexpr int kThreads = 3;

// On Windows, an argument names Intel's OpenMP runtime, which is loaded as PyTorch would load it.
int main([[maybe_unused]] int count, [[maybe_unused]] char** arguments) {
#ifdef _WIN32
  _setmode(_fileno(stdin), _O_BINARY);
  _setmode(_fileno(stdout), _O_BINARY);
  if (count > 1 && !(LoadLibraryA(arguments[1]) && IntelOpenMp::loaded())) return 1;
#endif
  std::vector<Isa> isas = supported_isas();
#ifdef EMULATES_AVX_VNNI
  isas.push_back({"emulated_avx_vnni", avx_vnni_entries});
#endif
#ifdef EMULATES_AVX512_VNNI
  isas.push_back({"emulated_avx512_bf16", avx512_vnni_entries, {false, true}});
  isas.push_back({"emulated_amx", avx512_vnni_entries, {true, true}});
#endif
  for (const Isa& isa : isas) std::printf("%s ", isa.name);
  std::printf("\n");

  struct {
    Request request;
    void* address;
    size_t size;
    const Step* step;
    size_t isa;
  } in;
  while (std::fflush(stdout) == 0 && std::fread(&in, sizeof in, 1, stdin) == 1) {
    if (in.request == kAllocate) in.address = std::malloc(in.size);
    if (in.request == kWrite && std::fread(in.address, in.size, 1, stdin) != 1) return 1;
    if (in.request == kRead) std::fwrite(in.address, in.size, 1, stdout);
    if (in.request == kRun || in.request == kRunInBf16)
      isas.at(in.isa).run(static_cast<const Op*>(in.address), in.size, *in.step, kThreads,
                          in.request == kRunInBf16);
    if (in.request == kCount)
      in.address = reinterpret_cast<void*>(emulated::products[in.size].exchange(0));
    std::fwrite(&in.address, sizeof in.address, 1, stdout);
    if (in.request == kRelease) std::free(in.address);
  }
}
