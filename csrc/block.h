// The common transformer block in one call: RMS norm, attention with RoPE, RMS norm, and a gated MLP or MoE.
#pragma once
#include "attention.h"
#include "moe.h"

namespace snugfit {

struct Rotary {
  const float* cos;  // [tokens][dim]
  const float* sin;  // [tokens][dim]
  int dim;           // may be less than the head dimension
};

struct Block {
  Norm attention_norm;
  Norm query_norm;
  Norm key_norm;
  Norm mlp_norm;
  // With sandwich norms, which only a dense block may have, each sublayer's output is normalized too.
  Norm attention_output_norm;
  Norm mlp_output_norm;
  Matrices qkv;
  Matrices out;
  MoE mlp;                    // a dense block has one expert
  Router router;              // a dense block has a top_k of 0
  float residual_multiplier;  // multiplies what attention and the MLP add to the residual stream

  // Updates hidden [tokens][hidden size] in place.
  void forward(const Cpu& cpu, const Attention& attention, const BatchMetadata& metadata, const Rotary& rotary,
               float* hidden) const;
};

}  // namespace snugfit
