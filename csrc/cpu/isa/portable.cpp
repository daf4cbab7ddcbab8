#include "cpu/isa/portable.h"

#define XPU_LLM_ENTRY portable_entries
#include "cpu/kernels/run.h"
