// What PyTorch's XPU build would supply: a queue in a context of its own, and device memory.
#include <sycl/sycl.hpp>

#define EXPORT extern "C" __attribute__((visibility("default")))

EXPORT sycl::queue* make_queue() {
  const sycl::device device(sycl::cpu_selector_v);
  return new sycl::queue(sycl::context(device), device, sycl::property::queue::in_order());
}

EXPORT void* allocate(sycl::queue* queue, size_t bytes) {
  return sycl::malloc_device(bytes, *queue);
}

EXPORT void copy(sycl::queue* queue, void* to, const void* from, size_t bytes) {
  queue->memcpy(to, from, bytes).wait();
}

EXPORT void release(sycl::queue* queue, void* memory) { sycl::free(memory, *queue); }
