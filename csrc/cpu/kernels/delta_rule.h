// The gated delta rule. A chunk of tokens reads the state once and writes it once: what each token
// would have added for the later ones follows from the dot products of their keys and queries.
#pragma once

#include "cpu/kernels/common.h"

namespace xpu_llm {
namespace {

constexpr int kDeltaChunk = kAccumulators >= 8 ? 4 : 2;

struct DeltaToken {
  const float *query, *key, *value;
  float* output;
  float beta, decay;
};

float dot_of(const float* a, const float* b, int size) {
  Floats sum = splat(0);
  for (int i = 0; i < size; i += kLanes)
    sum = mul_add(load_up_to(a + i, size - i), load_up_to(b + i, size - i), sum);
  return sum_lanes(sum);
}

void scale_floats(float* values, int count, float factor) {
  for (int i = 0; i < count; i += kLanes)
    store_up_to(values + i, load_up_to(values + i, count - i) * splat(factor), count - i);
}

// Queries and keys are used as they are, and their gains go into the scalars.
template <int Tokens>
struct DeltaChunk {
  DeltaChunk(const DeltaToken* tokens, DeltaHeads heads) : tokens(tokens), heads(heads) {
    const int dim = heads.key_dim;
    for (int t = 0; t < Tokens; ++t) {
      const DeltaToken& own = tokens[t];
      key_gain[t] = 1 / sqrtf(dot_of(own.key, own.key, dim) + kUnitEps);
      query_gain[t] = 1 / sqrtf((dot_of(own.query, own.query, dim) + kUnitEps) * dim);
      float decay = 1;
      for (int s = t; s >= 0; decay *= tokens[s--].decay) {
        key_key[t][s] = s < t ? decay * dot_of(own.key, tokens[s].key, dim) : 0;
        query_key[t][s] = decay * dot_of(own.query, tokens[s].key, dim);
        to_end[s] = decay;
      }
      from_start[t] = decay;
    }
  }

  // For `Vectors` vectors of columns, of which only `count` exist unless they are `Whole`.
  template <int Vectors, bool Whole>
  void update(float* state, int column, int count) const {
    const auto read = [&](const float* row, int v) {
      return Whole ? load(row + column + v * kLanes) : load_up_to(row + column, count);
    };
    const auto write = [&](float* row, int v, Floats value) {
      Whole ? store(row + column + v * kLanes, value) : store_up_to(row + column, value, count);
    };
    const int rows = heads.key_dim, stride = heads.value_dim;
    const float *keys[Tokens], *queries[Tokens];
    Floats key_state[Tokens][Vectors], query_state[Tokens][Vectors], deltas[Tokens][Vectors];
    XPU_LLM_UNROLL
    for (int t = 0; t < Tokens; ++t) {
      keys[t] = tokens[t].key, queries[t] = tokens[t].query;
      XPU_LLM_UNROLL
      for (int v = 0; v < Vectors; ++v) key_state[t][v] = query_state[t][v] = splat(0);
    }
    for (int i = 0; i < rows; ++i) {
      XPU_LLM_UNROLL
      for (int v = 0; v < Vectors; ++v) {
        const Floats old = read(state + i * stride, v);
        XPU_LLM_UNROLL
        for (int t = 0; t < Tokens; ++t) {
          key_state[t][v] = mul_add(splat(keys[t][i]), old, key_state[t][v]);
          query_state[t][v] = mul_add(splat(queries[t][i]), old, query_state[t][v]);
        }
      }
    }
    XPU_LLM_UNROLL
    for (int v = 0; v < Vectors; ++v) {
      XPU_LLM_UNROLL
      for (int t = 0; t < Tokens; ++t) {
        Floats known = key_state[t][v] * splat(from_start[t]),
               out = query_state[t][v] * splat(from_start[t]);
        XPU_LLM_UNROLL
        for (int s = 0; s < t; ++s) known = mul_add(splat(key_key[t][s]), deltas[s][v], known);
        deltas[t][v] = mul_add(known, splat(-key_gain[t]), read(tokens[t].value, v)) *
                       splat(tokens[t].beta * key_gain[t]);
        XPU_LLM_UNROLL
        for (int s = 0; s <= t; ++s) out = mul_add(splat(query_key[t][s]), deltas[s][v], out);
        write(tokens[t].output, v, out * splat(query_gain[t]));
      }
      XPU_LLM_UNROLL
      for (int t = 0; t < Tokens; ++t) deltas[t][v] = deltas[t][v] * splat(to_end[t]);
    }
    const Floats decay = splat(from_start[Tokens - 1]);
    for (int i = 0; i < rows; ++i) {
      float key[Tokens];
      XPU_LLM_UNROLL
      for (int t = 0; t < Tokens; ++t) key[t] = keys[t][i];
      XPU_LLM_UNROLL
      for (int v = 0; v < Vectors; ++v) {
        Floats next = read(state + i * stride, v) * decay;
        XPU_LLM_UNROLL
        for (int t = 0; t < Tokens; ++t) next = mul_add(splat(key[t]), deltas[t][v], next);
        write(state + i * stride, v, next);
      }
    }
  }

  void update(float* state) const {
    // One token's pass waits for memory, and so takes whole rows where registers allow.
    constexpr int kVectors = kAccumulators < 8 ? 1 : 8 / Tokens;
    int column = 0;
    for (; column + kVectors * kLanes <= heads.value_dim; column += kVectors * kLanes)
      update<kVectors, true>(state, column, 0);
    for (; column < heads.value_dim; column += kLanes)
      update<1, false>(state, column, heads.value_dim - column);
  }

  const DeltaToken* tokens;
  DeltaHeads heads;
  float key_gain[Tokens], query_gain[Tokens];
  // The decay up to each token, and from each to the last.
  float from_start[Tokens], to_end[Tokens];
  // Times the decay between the two.
  float key_key[Tokens][Tokens], query_key[Tokens][Tokens];
};

void run(const DeltaRuleOp& op, const Step& step, Worker& worker) {
  const Recurrent& layer = step.layers[op.layer].recurrent;
  const DeltaHeads heads = op.heads;
  const int key_width = heads.keys * heads.key_dim;
  const int64_t size = int64_t{heads.key_dim} * heads.value_dim;
  worker.share(int64_t{step.sequences} * heads.values, [&](int64_t item) {
    const Sequence sequence = sequence_at(shape_of(step), step.starts, step.lengths,
                                          static_cast<int>(item / heads.values));
    const int head = static_cast<int>(item % heads.values);
    const int64_t slot = step.slots ? step.slots[sequence.index] : sequence.index;
    float* state = layer.matrices + (slot * heads.values + head) * size;
    const float rate = expf(element(op.a_log, head));
    // `index` counts the heads, or all their rows.
    const auto decay_of = [&](const float* gates, int index) {
      const float a = (gates ? gates[heads.values + index] : 0) + element(op.dt_bias, index);
      return expf(op.lowest_decay != 0 ? op.lowest_decay / (1 + expf(-rate * a))
                                       : -rate * softplus(a));
    };
    // Null for padding.
    const auto gates_at = [&](int t) -> const float* {
      const int token = sequence.first_token + t;
      const bool is_padding =
          is_hidden(last_mask_row(step), step.mask_sequence_stride, sequence, token);
      return is_padding ? nullptr : row_of(step, op.gates, token);
    };
    const auto token_at = [&](int t) {
      const int token = sequence.first_token + t;
      const float* qkv = row_of(step, op.qkv, token);
      const float* query = qkv + head / (heads.values / heads.keys) * heads.key_dim;
      const float* value = qkv + 2 * key_width + head * heads.value_dim;
      float* output = row_of(step, op.output, token) + head * heads.value_dim;
      if (t + kDeltaChunk < sequence.queries) {
        const size_t ahead = size_t{kDeltaChunk} * op.qkv.width;
        prefetch_floats(query, ahead, heads.key_dim);
        prefetch_floats(query, ahead + key_width, heads.key_dim);
        prefetch_floats(value, ahead, heads.value_dim);
        prefetch_floats(output, size_t{kDeltaChunk} * op.output.width, heads.value_dim);
      }
      const float* gates = gates_at(t);
      const float beta = op.beta_scale / (1 + expf(gates ? -gates[head] : 0));
      return DeltaToken{query, query + key_width,
                        value, output,
                        beta,  op.decays_rows ? 1 : decay_of(gates, head)};
    };

    const int first_recorded = sequence.queries - layer.history_length;
    DeltaToken tokens[kDeltaChunk];
    int t = 0;
    for (; t + kDeltaChunk <= first_recorded && !op.decays_rows; t += kDeltaChunk) {
      for (int i = 0; i < kDeltaChunk; ++i) tokens[i] = token_at(t + i);
      DeltaChunk<kDeltaChunk>(tokens, heads).update(state);
    }
    for (; t < sequence.queries; ++t) {
      if (t >= first_recorded) {
        const int64_t entry = int64_t{t - first_recorded} * layer.slots + slot;
        std::memcpy(layer.history + (entry * heads.values + head) * size, state,
                    size * sizeof(float));
      }
      for (int i = 0; op.decays_rows && i < heads.key_dim; ++i)
        scale_floats(state + i * heads.value_dim, heads.value_dim,
                     decay_of(gates_at(t), head * heads.key_dim + i));
      tokens[0] = token_at(t);
      DeltaChunk<1>(tokens, heads).update(state);
    }
  });
}

}  // namespace
}  // namespace xpu_llm
