// Hints that only some compilers take.
#pragma once

#if defined(SYCL_LANGUAGE_VERSION)
#define XPU_LLM_INLINE inline __attribute__((always_inline))
#define XPU_LLM_UNROLL _Pragma("unroll")
#define XPU_LLM_NO_UNROLL _Pragma("nounroll")
#elif defined(__GNUC__)
#define XPU_LLM_INLINE inline __attribute__((always_inline))
#define XPU_LLM_NOINLINE __attribute__((noinline))
#define XPU_LLM_UNROLL _Pragma("GCC unroll 16")
// Unrolled first, a short loop vectorizes worse and compiles far more slowly.
#define XPU_LLM_KEEP_LOOP _Pragma("GCC unroll 4")
// Without the empty statement, GCC drops the calls to a function that does nothing but prefetch.
#define XPU_LLM_PREFETCH_TO(address, locality) \
  do {                                         \
    __builtin_prefetch(address, 0, locality);  \
    __asm__ volatile("" : :);                  \
  } while (false)
#define XPU_LLM_PREFETCH(address) XPU_LLM_PREFETCH_TO(address, 3)
#define XPU_LLM_PREFETCH_FAR(address) XPU_LLM_PREFETCH_TO(address, 2)
#else
#include <intrin.h>
#define XPU_LLM_INLINE __forceinline
#define XPU_LLM_NOINLINE __declspec(noinline)
#define XPU_LLM_UNROLL
#define XPU_LLM_KEEP_LOOP
#ifdef _M_X64
#define XPU_LLM_PREFETCH(address) _mm_prefetch(static_cast<const char*>(address), _MM_HINT_T0)
#define XPU_LLM_PREFETCH_FAR(address) _mm_prefetch(static_cast<const char*>(address), _MM_HINT_T1)
#else
#define XPU_LLM_PREFETCH(address) __prefetch(address)
#define XPU_LLM_PREFETCH_FAR(address) __prefetch(address)
#endif
#endif

// Fixes the order of a chain of integer additions. GCC otherwise does all the multiplications
// first, and spills their results.
#if defined(__GNUC__) && defined(__AVX2__)
#define XPU_LLM_PIN(vector) __asm__("" : "+x"(vector))
// Has an array read from memory, where GCC would take its vector apart with slower instructions.
#define XPU_LLM_IN_MEMORY(array) __asm__("" : "+m"(array))
#else
#define XPU_LLM_PIN(vector) (void)0
#define XPU_LLM_IN_MEMORY(array) (void)0
#endif
