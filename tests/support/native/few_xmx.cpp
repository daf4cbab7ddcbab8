// The XMX kernels that the ordinary tests emulate. tests/check_xmx.py builds them all.
#include "sycl/kernels/xmx.h"

using namespace xpu_llm;

XMX_INPUT_KERNELS(8)
XMX_GEMM(8, q4_k, Tile<4, scalings::SuperBlockAffine>)
XMX_ATTENTION(8, e4m3, E4m3, 128)

XMX_INPUT_KERNELS(16)
XMX_GEMM(16, sym_int4, Tile<4, scalings::Symmetric>)
XMX_GEMM(16, fp16, Half)
XMX_ATTENTION(16, fp16, Half, 128)
