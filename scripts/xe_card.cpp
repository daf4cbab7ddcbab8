// The memory that PyTorch's XPU build would supply, and what the driver says of a kernel.
#include "sycl/launcher/device.h"

extern "C" __attribute__((visibility("default"))) void* allocate(sycl::queue* queue, size_t bytes,
                                                                 bool on_host) {
  return sycl::malloc(bytes, *queue, on_host ? sycl::usm::alloc::host : sycl::usm::alloc::device);
}

// The oldest libsycl 8 has no such query.
#if __LIBSYCL_MAJOR_VERSION >= 9
extern "C"
    __attribute__((visibility("default"))) size_t spill(sycl::queue* queue, xpu_llm::Device* device,
                                                        const char* name) {
  namespace info = sycl::ext::intel::info::kernel_device_specific;
  return device->find(name)->get_info<info::spill_memory_size>(queue->get_device());
}
#endif
