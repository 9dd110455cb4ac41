// Multi-head latent attention, computed on the compressed KV. model/mla.py has the same in torch, and explains it.
#pragma once
#include "../attention.h"
#include "residual.h"
#include "rotary.h"

namespace snugfit {

struct MLA {
  Residual residual;
  Matrices inputs;    // the queries or their compressed form, and then the compressed KV and the keys' RoPE part
  Matrices query_up;  // empty where the queries are not compressed
  Matrices out;
  Norm query_norm;
  Norm kv_norm;
  const float* to_keys;    // [heads][rank][nope_dim]
  const float* to_values;  // [heads][value_dim][rank]
  int nope_dim;
  int value_dim;
  bool is_interleaved;  // whether the layers give RoPE's pairs side by side

  void forward(const Cpu& cpu, const Attention& attention, const BatchMetadata& metadata, const Rotary& rotary,
               float* hidden) const;
};

}  // namespace snugfit
