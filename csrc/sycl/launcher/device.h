// The kernels that have been loaded for one device, and their submission to a queue.
#pragma once

#include <atomic>
#include <mutex>
#include <set>
#include <string>
#include <sycl/sycl.hpp>
#include <unordered_map>
#include <vector>

#include "sycl/arguments.h"

namespace xpu_llm {

// Arguments are set on the kernel itself, which all threads share, and the runtime does not lock it
// for a graph. So launches, and graphs of them, are submitted one at a time.
inline std::mutex& launch_mutex() {
  static std::mutex mutex;
  return mutex;
}

class Device {
 public:
  explicit Device(const sycl::queue& queue)
      : context_(queue.get_context()), device_(queue.get_device()) {}

  // Compiles a SPIR-V module that holds the one kernel `name`.
  void load(const std::string& name, const std::byte* spirv, size_t size) {
    const std::string symbol = "_ZTS" + std::to_string(name.size()) + name;
    add(name, build(symbol, {spirv, spirv + size}));
  }

  void add(const std::string& name, const sycl::kernel& kernel) {
    const std::lock_guard lock(mutex_);
    kernels_.emplace(name, kernel);
  }

  // Null until it is loaded. A loaded kernel stays where it is.
  const sycl::kernel* find(const std::string& name) {
    const std::lock_guard lock(mutex_);
    const auto found = kernels_.find(name);
    return found == kernels_.end() ? nullptr : &found->second;
  }

  template <class Arguments>
  void submit(sycl::queue& queue, const std::string& name, int64_t groups, const Arguments& args) {
    const sycl::nd_range<1> range(static_cast<size_t>(groups) * args.kItems, args.kItems);
    const auto launch = [&](sycl::handler& handler) {
      args.each([&](auto... values) { handler.set_args(values...); });
      handler.parallel_for(range, *find(name));
    };
    const std::lock_guard lock(launch_mutex());
    // Nothing here needs an event. But some releases of libsycl 8 take the last event of an
    // in-order queue for a barrier, which is what PyTorch's own events are.
#if __LIBSYCL_MAJOR_VERSION >= 9
    sycl::ext::oneapi::experimental::submit(queue, launch);
#else
    queue.submit(launch);
#endif
  }

  void count(int64_t launches) { launches_.fetch_add(launches, std::memory_order_relaxed); }

  void check(const sycl::queue& queue) const {
    if (!queue.is_in_order()) throw std::invalid_argument("the queue is not in order");
    if (queue.get_device() != device_ || queue.get_context() != context_)
      throw std::invalid_argument("the queue belongs to another device or context");
  }

  int64_t launches() const { return launches_.load(std::memory_order_relaxed); }

 private:
  sycl::kernel build(const std::string& symbol, const std::vector<std::byte>& spirv) const {
#ifdef XPU_LLM_LINKED_KERNELS
    // The sanitizer instruments only kernels that are linked into the program.
    (void)spirv;
    for (const sycl::kernel_id& id : sycl::get_kernel_ids())
      if (symbol == id.get_name())
        return sycl::get_kernel_bundle<sycl::bundle_state::executable>(context_, {device_}, {id})
            .get_kernel(id);
    throw std::invalid_argument("no kernel is called " + symbol);
#else
    namespace syclex = sycl::ext::oneapi::experimental;
    auto source =
        syclex::create_kernel_bundle_from_source(context_, syclex::source_language::spirv, spirv);
    return syclex::build(source, std::vector{device_}).ext_oneapi_get_kernel(symbol);
#endif
  }

  const sycl::context context_;
  const sycl::device device_;
  std::mutex mutex_;
  std::unordered_map<std::string, sycl::kernel> kernels_;
  std::atomic<int64_t> launches_{0};
};

}  // namespace xpu_llm
