// Instantiates every kernel for the XMX units, in the forms for sub-groups of 8 and of 16.
#include "sycl/kernels/xmx.h"

using namespace xpu_llm;

#define GEMMS(format, ...) XMX_GEMM(8, format, __VA_ARGS__) XMX_GEMM(16, format, __VA_ARGS__)
#define TILE_GEMMS(format, ...) GEMMS(format, Tile<__VA_ARGS__>)
#define ATTENTIONS(dtype, T)       \
  XMX_ATTENTION(8, dtype, T, 128)  \
  XMX_ATTENTION(8, dtype, T, 256)  \
  XMX_ATTENTION(16, dtype, T, 128) \
  XMX_ATTENTION(16, dtype, T, 256)

XMX_INPUT_KERNELS(8)
XMX_INPUT_KERNELS(16)

GEMMS(fp16, Half)
GEMMS(bf16, Bf16)
XPU_LLM_GEMM_FORMATS(TILE_GEMMS)

ATTENTIONS(fp16, Half)
ATTENTIONS(bf16, Bf16)
ATTENTIONS(e4m3, E4m3)
ATTENTIONS(e5m2, E5m2)
ATTENTIONS(int8, int8_t)
