// A Level Zero driver that is Intel's, but for one function. zeContextMakeMemoryResident fails in
// simulation, and SYCL makes no context without it.
#include <dlfcn.h>

// The start of ze_context_dditable_t.
struct ContextTable {
  void *create, *destroy, *get_status, *system_barrier;
  int (*make_memory_resident)(void);
};

static int do_nothing(void) { return 0; }

int zeGetContextProcAddrTable(int version, struct ContextTable* table) {
  void* driver = dlopen("libze_intel_gpu.so.1", RTLD_NOW);
  int (*original)(int, struct ContextTable*) = dlsym(driver, "zeGetContextProcAddrTable");
  const int status = original(version, table);
  table->make_memory_resident = do_nothing;
  return status;
}
