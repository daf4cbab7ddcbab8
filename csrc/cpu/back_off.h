// How many threads a decode step takes. Its barriers are microseconds apart, so a thread that
// shares its core with another process stops all the others for as long as it is off that core.
#pragma once

#include <algorithm>

namespace xpu_llm {

class BackOff {
 public:
  int threads(int most) const { return std::max(1, most - withheld_); }

  // A call on threads(most), and the longest that any of them waited in all.
  void record(int most, double seconds, double waited) {
    window_ = {window_.calls + 1, window_.seconds + seconds, window_.waited + waited};
    clock_ += seconds;
    if (window_.seconds < kWindowSeconds || window_.calls < kWindowCalls) return;
    const double mean = window_.seconds / window_.calls;
    const bool is_stalled = window_.waited > kStalledShare * window_.seconds;
    window_ = {};
    if (mean_before_ > 0) {
      // Waiting for a disk, or for a hypervisor, is no better on fewer threads.
      const bool has_helped = mean < mean_before_;
      mean_before_ = 0;
      pause_ = has_helped ? kPauseSeconds : std::min(4 * pause_, kLongestPauseSeconds);
      (has_helped ? add_at_ : withhold_at_) = clock_ + pause_;
      withheld_ -= !has_helped;
    }
    if (is_stalled && threads(most) > 1 && clock_ >= withhold_at_) {
      ++withheld_;
      mean_before_ = mean;
    } else if (withheld_ > 0 && clock_ >= add_at_) {
      --withheld_;
    }
  }

 private:
  // A window spans many of the scheduler's time slices.
  static constexpr double kWindowSeconds = 0.1, kWindowCalls = 4, kStalledShare = 0.25;
  static constexpr double kPauseSeconds = 2, kLongestPauseSeconds = 64;

  struct {
    double calls, seconds, waited;
  } window_ = {};
  int withheld_ = 0;
  // Above zero while one thread fewer is on trial.
  double mean_before_ = 0;
  // In the time that calls have taken.
  double clock_ = 0, add_at_ = 0, withhold_at_ = 0, pause_ = kPauseSeconds;
};

}  // namespace xpu_llm
