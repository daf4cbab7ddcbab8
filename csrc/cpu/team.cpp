#include "cpu/team.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <memory>
#include <thread>
#include <vector>

#ifdef _OPENMP
#include <omp.h>
#endif
#if defined(__x86_64__) || defined(_M_X64)
#include <immintrin.h>
#endif

#include "cpu/back_off.h"
#include "scalars.h"
#ifdef _WIN32
#include "cpu/intel_openmp.h"
#endif

namespace xpu_llm {
namespace {

constexpr size_t kCacheLine = 64;
// Some tens of microseconds: past that, the thread we wait for probably needs our core.
constexpr int kSpinsBeforeYield = 2000;

struct alignas(kCacheLine) Counter {
  std::atomic<int64_t> value{0};
};

double now() {
  return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch()).count();
}

template <class Work>
void in_parallel([[maybe_unused]] int threads, Work work) {
#ifdef _WIN32
  if (const IntelOpenMp* intel = IntelOpenMp::loaded()) return intel->parallel(threads, work);
#endif
#ifdef _OPENMP
#pragma omp parallel num_threads(threads)
  {
    work(omp_get_thread_num(), omp_get_num_threads());
  }
#else
  work(0, 1);
#endif
}

void relax() {
#if defined(__x86_64__) || defined(_M_X64)
  _mm_pause();
#endif
}

}  // namespace

struct TeamState {
  explicit TeamState(int threads) : cursors(2 * static_cast<size_t>(threads)) {}

  // Two for each thread, used in turns, so that one can be reset while the other is in use.
  std::vector<Counter> cursors;
  Counter arrivals;
};

// An atomic addition stalls the reads behind it, so take much at first and little near the end.
Worker::Claim Worker::claim(int owner, int64_t length) {
  auto& cursor = team_.cursors[2 * owner + phase_ % 2].value;
  // Reading first spares a finished share's cache line a write from every helper.
  const int64_t left = length - cursor.load(std::memory_order_relaxed);
  if (left <= 0) return {length, length};
  const int64_t count = ceil_div<int64_t>(left, 4);
  const int64_t first = cursor.fetch_add(count, std::memory_order_relaxed);
  return {first, smaller(first + count, length)};
}

// OpenMP's own barrier makes a system call, which is as long as a small op.
void Worker::barrier() {
  ++phase_;
  team_.cursors[2 * index_ + phase_ % 2].value.store(0, std::memory_order_relaxed);
  auto& arrivals = team_.arrivals.value;
  const int64_t everyone = int64_t{phase_} * size_;
  arrivals.fetch_add(1, std::memory_order_acq_rel);
  const auto is_over = [&] { return arrivals.load(std::memory_order_acquire) >= everyone; };
  for (int spins = 0; spins < kSpinsBeforeYield; ++spins) {
    if (is_over()) return;
    relax();
  }
  const double start = now();
  while (!is_over()) std::this_thread::yield();
  waited_ += now() - start;
}

double run_team(int threads, ScratchSize scratch, void (*task)(Worker&, const void*),
                const void* context) {
  const size_t shared = round_up(scratch.shared, kCacheLine);
  const size_t own = round_up(scratch.own, kCacheLine);
  const std::unique_ptr<std::byte[]> memory(new std::byte[shared + own * threads + kCacheLine]);
  std::byte* base = memory.get() + kCacheLine - reinterpret_cast<size_t>(memory.get()) % kCacheLine;
  TeamState team(threads);
  std::vector<double> waits(threads);
  // OpenMP's own barriers, at both ends, count as the caller's waiting.
  const double start = now();
  // OpenMP may grant fewer threads than we asked for.
  in_parallel(threads, [&](int index, int size) {
    const double begun = index == 0 ? now() : 0;
    Worker worker(team, index, size, base, base + shared + own * index);
    task(worker, context);
    waits[index] = worker.waited() - (index == 0 ? now() - begun : 0);
  });
  waits[0] += now() - start;
  return *std::max_element(waits.begin(), waits.end());
}

void run_team_with_back_off(int threads, ScratchSize scratch, void (*task)(Worker&, const void*),
                            const void* context) {
  // Each calling thread has an OpenMP team of its own.
  thread_local BackOff back_off;
  const double start = now();
  const double waited = run_team(back_off.threads(threads), scratch, task, context);
  if (threads > 1) back_off.record(threads, now() - start, waited);
}

bool has_threads() {
#if defined(_OPENMP)
  return true;
#elif defined(_WIN32)
  return IntelOpenMp::loaded();
#else
  return false;
#endif
}

}  // namespace xpu_llm
