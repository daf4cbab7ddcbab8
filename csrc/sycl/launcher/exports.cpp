// The launcher's C interface. It is host code only, built on the user's machine against the SYCL
// runtime that PyTorch brought, since a queue cannot cross from one runtime version to another.
#include <algorithm>
#include <sstream>

#include "sycl/launcher/device.h"
#include "sycl/launcher/launches.h"
#include "sycl/launcher/replay.h"
#include "sycl/launcher/rope_fusion.h"
#include "sycl/launcher/xmx_launches.h"

#ifdef _WIN32
#define XPU_LLM_EXPORT extern "C" __declspec(dllexport)
#else
#define XPU_LLM_EXPORT extern "C" __attribute__((visibility("default")))
#endif

using namespace xpu_llm;

namespace {

enum Status { kDone, kFailed, kNeedsKernels };

thread_local std::string message;

template <class Body>
Status guarded(Body body) {
  try {
    return body();
  } catch (const std::exception& error) {
    message = error.what();
    return kFailed;
  }
}

// Calls emit(sink) twice. Nothing is submitted unless all of it can be, so the caller may load the
// missing kernels and ask again, or run the same step some other way.
template <class Emit>
Status submit_all(Device& device, sycl::queue& queue, Emit emit) {
  device.check(queue);
  std::set<std::string> missing;
  auto look_up = [&](const std::string& name, int64_t groups, const auto& args) {
    if (groups * args.kItems > INT32_MAX) throw std::invalid_argument("a launch is too large");
    if (!device.find(name)) missing.insert(name);
  };
  emit(look_up);
  if (!missing.empty()) {
    message.clear();
    for (const std::string& name : missing) message += name + " ";
    return kNeedsKernels;
  }
  int64_t launches = 0;
  auto submit = [&](const std::string& name, int64_t groups, const auto& args) {
    device.submit(queue, name, groups, args);
    ++launches;
  };
  emit(submit);
  if (!Replay::is_recording(queue)) device.count(launches);
  return kDone;
}

}  // namespace

XPU_LLM_EXPORT int64_t xpu_llm_layout_signature() { return kLayoutSignature; }

XPU_LLM_EXPORT int64_t xpu_llm_op_kinds() { return kOpKindsOf<Launches<int>>; }

// The error, the missing kernels' names or the description that this thread's last call left.
XPU_LLM_EXPORT const char* xpu_llm_message() { return message.c_str(); }

// Queues and devices live as long as the process: the runtime may be gone before destructors run.
XPU_LLM_EXPORT Status xpu_llm_cpu_queue(sycl::queue** queue) {
  return guarded([&] {
    *queue = new sycl::queue(sycl::cpu_selector_v, sycl::property::queue::in_order());
    return kDone;
  });
}

XPU_LLM_EXPORT Status xpu_llm_open(sycl::queue* queue, Device** device) {
  return guarded([&] {
    *device = new Device(*queue);
    return kDone;
  });
}

// For a process that has no queue from PyTorch. Null past the last device.
XPU_LLM_EXPORT Status xpu_llm_queue_at(int index, sycl::queue** queue) {
  return guarded([&] {
    const std::vector<sycl::device> devices = sycl::device::get_devices();
    *queue = nullptr;
    if (static_cast<size_t>(index) < devices.size())
      *queue = new sycl::queue(sycl::context(devices[index]), devices[index],
                               sycl::property::queue::in_order());
    return kDone;
  });
}

// Leaves "key=value" lines as the message.
XPU_LLM_EXPORT Status xpu_llm_describe(sycl::queue* queue) {
  return guarded([&] {
    namespace info = sycl::info::device;
    const sycl::device device = queue->get_device();
    const auto sizes = device.get_info<info::sub_group_sizes>();
    const bool counts_threads = device.has(sycl::aspect::ext_intel_gpu_hw_threads_per_eu);
    std::ostringstream out;
    out << "name=" << device.get_info<info::name>()
        << "\ndriver=" << device.get_info<info::driver_version>()
        << "\nplatform=" << device.get_platform().get_info<sycl::info::platform::name>()
        << "\ncompute_units=" << device.get_info<info::max_compute_units>() << "\nthreads_per_unit="
        << (counts_threads
                ? device.get_info<sycl::ext::intel::info::device::gpu_hw_threads_per_eu>()
                : 8)
        << "\nhas_graphs=" << device.has(sycl::aspect::ext_oneapi_limited_graph)
        << "\nwork_group_size=" << device.get_info<info::max_work_group_size>()
        << "\nlocal_memory=" << device.get_info<info::local_mem_size>()
        << "\nmemory=" << device.get_info<info::global_mem_size>()
        << "\nlargest_allocation=" << device.get_info<info::max_mem_alloc_size>()
        << "\nhas_xmx=" << (device.is_gpu() && device.has(sycl::aspect::ext_intel_matrix))
        << "\nhas_sub_group_8=" << std::count(sizes.begin(), sizes.end(), size_t{8})
        << "\nhas_sub_group_16=" << std::count(sizes.begin(), sizes.end(), size_t{kSubGroup});
    message = out.str();
    return kDone;
  });
}

XPU_LLM_EXPORT Status xpu_llm_load(Device* device, const char* name, const std::byte* spirv,
                                   size_t size) {
  return guarded([&] {
    device->load(name, spirv, size);
    return kDone;
  });
}

// Gives `device` a kernel that `from` has loaded, once that has passed its self-test there.
XPU_LLM_EXPORT Status xpu_llm_adopt(Device* device, Device* from, const char* name) {
  return guarded([&] {
    const sycl::kernel* kernel = from->find(name);
    if (!kernel) throw std::invalid_argument(std::string(name) + " is not loaded");
    device->add(name, *kernel);
    return kDone;
  });
}

// Submits the ops, and returns without waiting for them. `lanes` is null, or has for each op the
// form of the XMX kernels that it should run on, or 0.
XPU_LLM_EXPORT Status xpu_llm_run(Device* device, sycl::queue* queue, const Op* ops, int count,
                                  const Step* step, int sub_groups, const uint8_t* lanes) {
  return guarded([&] {
    return submit_all(*device, *queue, [&](auto& sink) {
      RopeFusion fusion(sink);
      for (int i = 0; i < count; ++i)
        visit(ops[i], XmxLaunches(fusion, *step, sub_groups, lanes ? lanes[i] : 0));
      fusion.flush();
    });
  });
}

// Whatever is submitted to `recorder` becomes the replay, until that first runs.
XPU_LLM_EXPORT Status xpu_llm_record(sycl::queue* queue, sycl::queue** recorder, Replay** replay) {
  return guarded([&] {
    *replay = new Replay(*queue);
    *recorder = &(*replay)->recorder();
    return kDone;
  });
}

// Gives the recorded step's sequences this length, and submits its launches.
XPU_LLM_EXPORT Status xpu_llm_replay(Device* device, sycl::queue* queue, Replay* replay,
                                     const Step* step, int length) {
  return guarded([&] {
    const SetLengths<> lengths{const_cast<int32_t*>(step->starts),
                               const_cast<int32_t*>(step->lengths),
                               {step->sequences, step->max_queries, length}};
    const Status status = submit_all(*device, *queue, [&](auto& sink) {
      sink("set_lengths", ceil_div(step->sequences, SetLengths<>::kItems), lengths);
    });
    if (status == kDone) device->count(replay->submit(*queue));
    return status;
  });
}

XPU_LLM_EXPORT Status xpu_llm_release(Replay* replay) {
  return guarded([&] {
    Replay::release(replay);
    return kDone;
  });
}

// Submits the dequantization of a whole segment.
XPU_LLM_EXPORT Status xpu_llm_decode(Device* device, sycl::queue* queue, const Segment* segment,
                                     int width, void* output, DType dtype) {
  return guarded([&] {
    return submit_all(*device, *queue, [&](auto& sink) {
      decode_rows(sink, *segment, nullptr, output, nullptr,
                  {segment->rows, segment->rows, width, dtype});
    });
  });
}

XPU_LLM_EXPORT Status xpu_llm_wait(sycl::queue* queue) {
  return guarded([&] {
    queue->wait_and_throw();
    return kDone;
  });
}

XPU_LLM_EXPORT int64_t xpu_llm_launches(Device* device) { return device->launches(); }
