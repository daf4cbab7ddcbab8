// A step's launches, recorded once as a SYCL graph, which is then submitted as one command.
#pragma once

#include <list>
#include <memory>
#include <mutex>
#include <optional>
#include <sycl/sycl.hpp>

#include "sycl/launcher/device.h"

namespace xpu_llm {

namespace syclex = sycl::ext::oneapi::experimental;

class Replay {
 public:
  // It records on a queue of its own, so that other threads can go on using `like`.
  explicit Replay(const sycl::queue& like)
      : recorder_(like.get_context(), like.get_device(), sycl::property::queue::in_order()),
        graph_(like.get_context(), like.get_device()) {
    graph_.begin_recording(recorder_);
  }

  static bool is_recording(const sycl::queue& queue) {
    return queue.ext_oneapi_get_state() == syclex::queue_state::recording;
  }

  sycl::queue& recorder() { return recorder_; }

  // Returns the number of launches. The first call ends the recording.
  int64_t submit(sycl::queue& queue) {
    const std::lock_guard lock(launch_mutex());
    if (is_recording(recorder_)) {
      graph_.end_recording();
      launches_ = static_cast<int64_t>(graph_.get_nodes().size());
    }
    Copy& copy = copies_[turn_];
    if (!copy.executable) copy.executable.emplace(graph_.finalize());
    copy.last_run = queue.ext_oneapi_graph(*copy.executable);
    turn_ = 1 - turn_;
    return launches_;
  }

  // A graph must outlive its runs. Rather than wait for them, leave it for a later call to free.
  static void release(Replay* replay) {
    static std::mutex mutex;
    // Never destroyed: the runtime may be gone by then.
    static auto* const released = new std::list<std::unique_ptr<Replay>>;
    const std::lock_guard lock(mutex);
    released->emplace_back(replay);
    if (is_recording(replay->recorder_)) replay->graph_.end_recording();
    released->remove_if([](const auto& each) { return each->is_idle(); });
  }

 private:
  struct Copy {
    std::optional<syclex::command_graph<syclex::graph_state::executable>> executable;
    std::optional<sycl::event> last_run;
  };

  bool is_idle() const {
    using Status = sycl::info::event::command_execution_status;
    for (const Copy& copy : copies_)
      if (copy.last_run &&
          copy.last_run->get_info<Status>() != sycl::info::event_command_status::complete)
        return false;
    return true;
  }

  sycl::queue recorder_;
  syclex::command_graph<syclex::graph_state::modifiable> graph_;
  // On Level Zero, submitting a graph makes the host wait for that graph's last run. With two that
  // take turns, a step can be queued while the one before it runs.
  Copy copies_[2];
  int turn_ = 0;
  int64_t launches_ = 0;
};

}  // namespace xpu_llm
