// PyTorch's Windows build runs on Intel's OpenMP runtime, where MSVC links Microsoft's. With both,
// the idle threads of one would spin on the cores that the other's need.
#pragma once

#define NOMINMAX 1
#define WIN32_LEAN_AND_MEAN
#include <windows.h>

#include <cstdint>

namespace xpu_llm {

// The calls that Intel's and LLVM's compilers make for `#pragma omp parallel num_threads(n)`.
class IntelOpenMp {
 public:
  // Null unless the process had loaded that runtime by the first call.
  static const IntelOpenMp* loaded() {
    static const IntelOpenMp runtime;
    return runtime.is_whole_ ? &runtime : nullptr;
  }

  // Calls body(index, size) on each of up to `threads` threads.
  template <class Body>
  void parallel(int threads, const Body& body) const {
    const Task task = [](int32_t*, int32_t*, const void* context) {
      (*static_cast<const Body*>(context))(loaded()->thread_num_(), loaded()->num_threads_());
    };
    static Location location;
    push_num_threads_(&location, global_thread_num_(&location), threads);
    fork_call_(&location, 1, task, &body);
  }

 private:
  // The runtime's ident_t.
  struct Location {
    int32_t reserved = 0;
    int32_t flags = 2;  // KMP_IDENT_KMPC
    int32_t more_reserved[2] = {};
    const char* source = ";unknown;unknown;0;0;;";
  };
  using Task = void (*)(int32_t*, int32_t*, const void*);

  IntelOpenMp() {
    const HMODULE library = GetModuleHandleW(L"libiomp5md.dll");
    is_whole_ = library && find(library, "__kmpc_global_thread_num", global_thread_num_) &&
                find(library, "__kmpc_push_num_threads", push_num_threads_) &&
                find(library, "__kmpc_fork_call", fork_call_) &&
                find(library, "omp_get_thread_num", thread_num_) &&
                find(library, "omp_get_num_threads", num_threads_);
  }

  template <class Function>
  static bool find(HMODULE library, const char* name, Function& out) {
    out = reinterpret_cast<Function>(reinterpret_cast<void (*)()>(GetProcAddress(library, name)));
    return out != nullptr;
  }

  int32_t (*global_thread_num_)(Location*) = nullptr;
  void (*push_num_threads_)(Location*, int32_t, int32_t) = nullptr;
  void (*fork_call_)(Location*, int32_t, Task, ...) = nullptr;
  int (*thread_num_)() = nullptr;
  int (*num_threads_)() = nullptr;
  bool is_whole_ = false;
};

}  // namespace xpu_llm
