// Chooses a token's experts, and their weights.
#pragma once
#include "machine.h"

namespace snugfit {

struct Router {
  int experts;
  int top_k;
  const float* weight;       // [experts][hidden size]
  const float* shared_gate;  // [hidden size]; null where no sigmoid gates a shared expert
  const float* choice_bias;  // [experts], which counts for the choice and not for the weights; may be null
  bool is_sigmoid;           // otherwise the scores are a softmax
  bool renormalizes;
  float multiplier;  // of the weights
  // Experts are chosen only from the groups whose best two have the highest sum.
  int groups;
  int top_groups;

  // Overwrites the logits.
  void choose(float* logits, int64_t* topk_ids, float* topk_weights) const;
};

}  // namespace snugfit
