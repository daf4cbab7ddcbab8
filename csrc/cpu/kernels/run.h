// Runs a range of ops in one parallel region. Each instruction set's file includes this last,
// with XPU_LLM_ENTRY as the name to export.
#pragma once

#include "cpu/entry.h"
#include "cpu/kernels/attention.h"
#include "cpu/kernels/causal_conv.h"
#include "cpu/kernels/delta_rule.h"
#include "cpu/kernels/embed.h"
#include "cpu/kernels/experts.h"
#include "cpu/kernels/gate.h"
#include "cpu/kernels/latent.h"
#include "cpu/kernels/linear.h"
#include "cpu/kernels/norm.h"
#include "cpu/kernels/rope.h"
#include "cpu/kernels/rounding.h"
#include "cpu/kernels/sample.h"
#include "cpu/kernels/search.h"
#include "cpu/kernels/selective_scan.h"

namespace xpu_llm {
namespace {

template <class Other>
ScratchSize scratch_size(const Other&, const Step&) {
  return {};
}

struct Call {
  const Op* ops;
  int count;
  const Step& step;
  Extensions extensions;
};

// Can be called with each op that has a `run`.
struct Kernels {
  const Step& step;
  Worker& worker;

  template <class AnyOp>
  auto operator()(const AnyOp& op) const -> decltype(run(op, step, worker)) {
    run(op, step, worker);
  }
};

void run_ops(Worker& worker, const void* context) {
  const Call& call = *static_cast<const Call*>(context);
  worker.extensions = call.extensions;
  for (int i = 0; i < call.count; ++i) {
    if (i + 1 < call.count && call.ops[i + 1].kind == OpKind::Linear)
      look_ahead(call.ops[i + 1].Linear);
    visit(call.ops[i], Kernels{call.step, worker});
  }
}

void run_in_team(const Op* ops, int count, const Step& step, int threads, Extensions extensions) {
  ScratchSize most;
  for (int i = 0; i < count; ++i) {
    visit(ops[i], [&](const auto& op) {
      const ScratchSize size = scratch_size(op, step);
      most.shared = larger(most.shared, size.shared);
      most.own = larger(most.own, size.own);
    });
  }
  const Call call{ops, count, step, extensions};
  // A prompt's phases outlast a time slice, so there the others take over a stopped thread's work.
  if (step.tokens <= kManyTokens) return run_team_with_back_off(threads, most, run_ops, &call);
  run_team(threads, most, run_ops, &call);
}

void search_in_team(const SearchJob& job, int threads) {
  run_team(threads, {}, search_groups, &job);
}

void round_in_team(const RoundingJob& job, int threads) {
  run_team(threads, {}, round_blocks, &job);
}

}  // namespace

const Entries XPU_LLM_ENTRY{run_in_team, search_in_team, round_in_team, kOpKindsOf<Kernels>};

}  // namespace xpu_llm
