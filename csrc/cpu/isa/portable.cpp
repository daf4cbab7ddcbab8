#include "cpu/isa/portable.h"

#define XPU_LLM_ENTRY run_portable
#include "cpu/kernels/run.h"
