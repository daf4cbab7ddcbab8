// Prints the multiply-adds a second of all OpenMP threads' vectors, in int8 and then in float32.
#include <immintrin.h>
#include <omp.h>

#include <cstdio>

#ifdef __AVX512VNNI__
using Ints = __m512i;
using Floats = __m512;
#else
using Ints = __m256i;
using Floats = __m256;
#endif

static Ints multiply_add(Ints sum, Ints x) {
#if defined(__AVX512VNNI__)
  return _mm512_dpbusd_epi32(sum, x, x);
#elif defined(__AVXVNNI__)
  return _mm256_dpbusd_avx_epi32(sum, x, x);
#else
  return _mm256_add_epi16(sum, _mm256_maddubs_epi16(x, x));
#endif
}
static Floats multiply_add(Floats sum, Floats x) { return sum + x * x; }

template <class Vector>
double rate(int products) {
  constexpr long kRounds = 30'000'000, kChains = 12;
  const double start = omp_get_wtime();
#pragma omp parallel
  {
    Vector sums[kChains] = {}, x = {};
    for (long round = 0; round < kRounds; ++round) {
#pragma GCC unroll 12
      for (int i = 0; i < kChains; ++i) {
        // The compiler must neither share the products nor drop the sums.
        asm volatile("" : "+v"(x), "+v"(sums[i]));
        sums[i] = multiply_add(sums[i], x);
      }
    }
  }
  return 1.0 * kRounds * kChains * products * omp_get_max_threads() / (omp_get_wtime() - start);
}

int main() { std::printf("%g %g\n", rate<Ints>(sizeof(Ints)), rate<Floats>(sizeof(Floats) / 4)); }
