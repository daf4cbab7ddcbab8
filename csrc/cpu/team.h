// The threads of one call, which stay in one parallel region and meet at barriers.
#pragma once

#include <cstddef>
#include <cstdint>

namespace xpu_llm {

struct TeamState;

// What a call may use beyond its instruction set's vectors. Only the AVX-512 kernels ask.
struct Extensions {
  bool amx = false;
  // Rounds float weights and their inputs, as a bfloat16 model's own code does.
  bool bf16 = false;
};

class Worker {
 public:
  Worker(TeamState& team, int index, int size, std::byte* shared, std::byte* own)
      : shared(shared), own(own), team_(team), index_(index), size_(size) {}

  // Calls body(i) once for each i below `count`, on some thread, and returns when all are done.
  // Each thread starts on a contiguous share, which keeps its reads one stream, and then helps
  // the others, so that a slow core delays nobody.
  template <class Body>
  void share(int64_t count, Body body) {
    for (int helped = 0; helped < size_; ++helped) {
      const int owner = (index_ + helped) % size_;
      const int64_t begin = count * owner / size_;
      const int64_t length = count * (owner + 1) / size_ - begin;
      for (Claim run; (run = claim(owner, length)).first < length;)
        for (int64_t i = run.first; i < run.end; ++i) body(begin + i);
    }
    barrier();
  }

  // Seconds at barriers, past the first few microseconds of each.
  double waited() const { return waited_; }

  // Scratch memory, 64-byte aligned and uninitialized: the team's, and this thread's.
  std::byte* const shared;
  std::byte* const own;
  Extensions extensions;

 private:
  struct Claim {
    int64_t first;
    int64_t end;
  };

  Claim claim(int owner, int64_t length);
  void barrier();

  TeamState& team_;
  const int index_;
  const int size_;
  unsigned phase_ = 0;
  double waited_ = 0;
};

struct ScratchSize {
  size_t shared = 0;
  size_t own = 0;
};

// Runs task(worker, context) on up to `threads` threads. Throws std::bad_alloc before any starts.
// Returns the most seconds that any of them waited for the others.
double run_team(int threads, ScratchSize scratch, void (*task)(Worker&, const void*),
                const void* context);

// The same for a task of many short phases, which takes fewer threads while that is faster.
void run_team_with_back_off(int threads, ScratchSize scratch, void (*task)(Worker&, const void*),
                            const void* context);

bool has_threads();

}  // namespace xpu_llm
