// The ops with recurrent state. Each keeps it on the chip for all of a step's tokens.
#pragma once

#include "sycl/kernels/gate.h"
#include "sycl/recurrent_arguments.h"

namespace xpu_llm {

struct CausalConvBody {
  static void run(const CausalConv<CausalConvBody>& args, Item item) {
    const CausalConvShape& shape = args.shape;
    const int groups = ceil_div(shape.channels, args.kItems);
    const int channel = item.group % groups * args.kItems + item.index;
    if (channel >= shape.channels) return;
    const Sequence sequence =
        sequence_at(shape.batch, args.starts, args.lengths, item.group / groups);
    const int slot = args.slots ? args.slots[sequence.index] : sequence.index;
    const int count = shape.input_count;
    uint8_t* state = args.inputs + row_offset(slot * shape.channels + channel,
                                              count * size_of(shape.state_dtype));
    // Negative tokens come before the step.
    const auto input = [&](int t) {
      if (t < 0) return element(state, shape.state_dtype, count + t);
      const int token = sequence.first_token + t;
      if (is_hidden(args.mask, shape.mask_stride, sequence, token)) return 0.0f;
      return args.input[row_offset(token, shape.input_width) + channel];
    };

    // The newest first.
    float weights[kMaxTaps], window[kMaxTaps];
    XPU_LLM_UNROLL
    for (int age = 0; age < kMaxTaps; ++age) {
      const int tap = (channel + 1) * shape.taps - 1 - age;
      weights[age] = age < shape.taps ? element(args.weight, shape.weight_dtype, tap) : 0.0f;
      window[age] = age < shape.taps - 1 ? input(-1 - age) : 0.0f;
    }
    const float bias = args.bias ? element(args.bias, shape.bias_dtype, channel) : 0.0f;
    XPU_LLM_NO_UNROLL
    for (int t = 0; t < sequence.queries; ++t) {
      float sum = bias;
      XPU_LLM_UNROLL
      for (int age = kMaxTaps - 1; age >= 0; --age) {
        window[age] = age ? window[larger(age - 1, 0)] : input(t);
        if (age < shape.taps) sum = sycl::fma(weights[age], window[age], sum);
      }
      args.output[row_offset(sequence.first_token + t, shape.channels) + channel] =
          activate(shape.activation, sum);
    }
    XPU_LLM_NO_UNROLL
    for (int i = 0; i < count; ++i) {
      const float value = input(sequence.queries - count + i);
      with_floats(state, shape.state_dtype, [&](auto* floats) { narrow(floats[i], value); });
    }
  }
};

// A lane has one column of the state, and a sub-group 16 of its rows.
struct DeltaRuleBody {
  static constexpr int kSubGroups = DeltaRule<>::kItems / kSubGroup;

  // Each sub-group's share of the sums over the rows.
  struct Shares {
    float key_state[kSubGroups][kSubGroup], query_state[kSubGroups][kSubGroup];
    float key_key[kSubGroups], query_query[kSubGroups], query_key[kSubGroups];
  };
  // Tokens take turns with two, which saves a second barrier.
  struct Local {
    Shares shares[2];
    // Stores straight from registers would keep an address for each row, and spill on Meteor Lake.
    float staged[kSubGroup][DeltaRule<>::kItems];
  };

  static void run(const DeltaRule<DeltaRuleBody>& args, Item item) {
    Local& local = item.local<Local>();
    const DeltaRuleShape& shape = args.shape;
    const DeltaHeads heads = shape.heads;
    const int strips = ceil_div(heads.value_dim, kSubGroup),
              head = item.group / strips % heads.values;
    const Sequence sequence =
        sequence_at(shape.batch, args.starts, args.lengths, item.group / strips / heads.values);
    const int column = item.group % strips * kSubGroup + item.lane,
              first_row = item.sub_index * kSubGroup;
    const int slot = args.slots ? args.slots[sequence.index] : sequence.index;
    const int rows = smaller(kSubGroup, heads.key_dim - first_row);
    const auto matrix_in = [&](float* matrices, int index) {
      return matrices + row_offset(index * heads.values + head, heads.key_dim * heads.value_dim);
    };
    const auto place = [&](int i) { return (first_row + i) * heads.value_dim + column; };
    float state[kSubGroup];
    const float* stored = matrix_in(args.matrices, slot);
    XPU_LLM_UNROLL
    for (int i = 0; i < kSubGroup; ++i)
      state[i] = i < rows && column < heads.value_dim ? stored[place(i)] : 0.0f;
    const auto store_state = [&](float* to) {
      XPU_LLM_UNROLL
      for (int i = 0; i < kSubGroup; ++i) local.staged[i][item.index] = state[i];
      XPU_LLM_NO_UNROLL
      for (int i = 0; i < rows; ++i)
        if (column < heads.value_dim) to[place(i)] = local.staged[i][item.index];
    };

    const int key_width = heads.keys * heads.key_dim, value_width = heads.values * heads.value_dim;
    const int row = first_row + item.lane,
              in_query = head / (heads.values / heads.keys) * heads.key_dim + row;
    const float rate = sycl::exp(element(args.a_log, shape.a_log_dtype, head));
    const int decays = shape.decays_rows ? heads.key_dim : 1;
    const int own_decay = head * decays + smaller(row, decays - 1);
    const float dt_bias = element(args.dt_bias, shape.dt_bias_dtype, own_decay);
    XPU_LLM_NO_UNROLL
    for (int t = 0; t < sequence.queries; ++t) {
      const int token = sequence.first_token + t,
                entry = shape.history_length - sequence.queries + t;
      if (entry >= 0) store_state(matrix_in(args.history, entry * shape.slot_count + slot));
      const bool is_padding = is_hidden(args.mask, shape.mask_stride, sequence, token);
      const float* gates = args.gates + row_offset(token, heads.values * (1 + decays));
      const float a = (is_padding ? 0.0f : gates[heads.values + own_decay]) + dt_bias;
      const float decay = sycl::exp(shape.lowest_decay != 0 ? shape.lowest_decay * sigmoid(rate * a)
                                                            : -rate * softplus(a));
      XPU_LLM_UNROLL
      for (int i = 0; i < kSubGroup; ++i) state[i] *= sycl::group_broadcast(item.sub, decay, i);

      const float* qkv = args.qkv + row_offset(token, 2 * key_width + value_width);
      const float query = row < heads.key_dim ? qkv[in_query] : 0.0f;
      const float key = row < heads.key_dim ? qkv[key_width + in_query] : 0.0f;
      float key_state = 0, query_state = 0;
      XPU_LLM_UNROLL
      for (int i = 0; i < kSubGroup; ++i) {
        key_state = sycl::fma(sycl::group_broadcast(item.sub, key, i), state[i], key_state);
        query_state = sycl::fma(sycl::group_broadcast(item.sub, query, i), state[i], query_state);
      }
      Shares& shares = local.shares[t % 2];
      shares.key_state[item.sub_index][item.lane] = key_state;
      shares.query_state[item.sub_index][item.lane] = query_state;
      float key_key = item.sum_lanes(key * key), query_query = item.sum_lanes(query * query);
      float query_key = item.sum_lanes(query * key);
      if (item.lane == 0) {
        shares.key_key[item.sub_index] = key_key;
        shares.query_query[item.sub_index] = query_query;
        shares.query_key[item.sub_index] = query_key;
      }
      item.barrier();
      key_state = query_state = key_key = query_query = query_key = 0;
      XPU_LLM_NO_UNROLL
      for (int s = 0; s < kSubGroups; ++s) {
        key_state += shares.key_state[s][item.lane];
        query_state += shares.query_state[s][item.lane];
        key_key += shares.key_key[s];
        query_query += shares.query_query[s];
        query_key += shares.query_key[s];
      }

      const float beta = shape.beta_scale * sigmoid(is_padding ? 0.0f : gates[head]);
      const float key_gain = sycl::rsqrt(key_key + kUnitEps);
      const int in_values = head * heads.value_dim + column;
      const float value = column < heads.value_dim ? qkv[2 * key_width + in_values] : 0.0f;
      const float delta = beta * key_gain * (value - key_gain * key_state);
      if (item.sub_index == 0 && column < heads.value_dim)
        args.output[row_offset(token, value_width) + in_values] =
            (query_state + query_key * delta) *
            sycl::rsqrt((query_query + kUnitEps) * heads.key_dim);
      XPU_LLM_UNROLL
      for (int i = 0; i < kSubGroup; ++i)
        state[i] = sycl::fma(sycl::group_broadcast(item.sub, key, i), delta, state[i]);
    }
    store_state(matrix_in(args.matrices, slot));
  }
};

// A sub-group has one row of a head's state, and a lane every 16th of its columns.
struct SelectiveScanBody {
  static constexpr int kSubGroups = SelectiveScan<>::kItems / kSubGroup;

  // In registers, the rows would spill on Alchemist.
  struct Local {
    float rows[kSubGroups][kMaxScanState];
  };

  static void run(const SelectiveScan<SelectiveScanBody>& args, Item item) {
    const SelectiveScanShape& shape = args.shape;
    const ScanHeads heads = shape.heads;
    const int width = heads.count * heads.dim, groups = ceil_div(width, kSubGroups);
    // No sub-group leaves early, so those past the last channel repeat it, and write nothing.
    const int wanted = item.group % groups * kSubGroups + item.sub_index;
    const int channel = smaller(wanted, width - 1), head = channel / heads.dim;
    const int columns = wanted < width ? heads.state_dim : 0;
    const Sequence sequence =
        sequence_at(shape.batch, args.starts, args.lengths, item.group / groups);
    const int slot = args.slots ? args.slots[sequence.index] : sequence.index;
    const auto each_column = [&](auto body) {
      XPU_LLM_NO_UNROLL
      for (int i = item.lane; i < columns; i += kSubGroup) body(i);
    };
    const auto row_in = [&](float* matrices, int index) {
      return matrices + row_offset(index * width + channel, heads.state_dim);
    };
    float* state = item.local<Local>().rows[item.sub_index];
    float* stored = row_in(args.matrices, slot);
    each_column([&](int i) { state[i] = stored[i]; });

    const float rate = sycl::exp(element(args.a_log, shape.a_log_dtype, head));
    const float dt_bias = element(args.dt_bias, shape.dt_bias_dtype, head);
    const float skip = element(args.skip, shape.skip_dtype, head);
    const int shared = heads.groups * heads.state_dim;
    const int b_at = width + head / (heads.count / heads.groups) * heads.state_dim;
    XPU_LLM_NO_UNROLL
    for (int t = 0; t < sequence.queries; ++t) {
      const int token = sequence.first_token + t,
                entry = shape.history_length - sequence.queries + t;
      if (entry >= 0) {
        float* past = row_in(args.history, entry * shape.slot_count + slot);
        each_column([&](int i) { past[i] = state[i]; });
      }
      const bool is_padding = is_hidden(args.mask, shape.mask_stride, sequence, token);
      const float* xbc = args.xbc + row_offset(token, width + 2 * shared);
      const float* dt = args.steps + row_offset(token + 1, shape.steps_width) - heads.count;
      const float time = softplus((is_padding ? 0.0f : dt[head]) + dt_bias);
      const float x = is_padding ? 0.0f : xbc[channel], decay = sycl::exp(-rate * time);
      float sum = 0;
      each_column([&](int i) {
        state[i] *= decay;
        if (is_padding) return;
        state[i] = sycl::fma(time * x, xbc[b_at + i], state[i]);
        sum = sycl::fma(state[i], xbc[b_at + shared + i], sum);
      });
      sum = item.sum_lanes(sum);
      if (item.lane == 0 && columns)
        args.output[row_offset(token, width) + channel] = sycl::fma(skip, x, sum);
    }
    each_column([&](int i) { stored[i] = state[i]; });
  }
};

}  // namespace xpu_llm
