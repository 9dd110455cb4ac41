// Attention with RoPE, and with or without QK norms and a gate on its output.
#pragma once
#include "../attention.h"
#include "residual.h"
#include "rotary.h"

namespace snugfit {

struct SelfAttention {
  Residual residual;
  Matrices qkv;
  Matrices out;
  Norm query_norm;
  Norm key_norm;
  bool has_gate;  // if so, each query is followed by the gate of its head's output

  // Updates hidden [tokens][hidden size] in place, as every sublayer does.
  void forward(const Cpu& cpu, const Attention& attention, const BatchMetadata& metadata, const Rotary& rotary,
               float* hidden) const;
};

}  // namespace snugfit
