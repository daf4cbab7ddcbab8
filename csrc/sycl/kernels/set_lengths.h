#pragma once

#include "sycl/kernels/common.h"

namespace xpu_llm {

struct SetLengthsBody {
  static void run(const SetLengths<SetLengthsBody>& args, Item item) {
    const int sequence = item.group * args.kItems + item.index;
    if (sequence >= args.batch.sequences) return;
    if (sequence == 0) args.starts[0] = 0;
    args.starts[sequence + 1] = (sequence + 1) * args.batch.max_queries;
    args.lengths[sequence] = args.batch.max_length;
  }
};

}  // namespace xpu_llm
