#include "router.h"

#include <algorithm>
#include <cmath>

namespace snugfit {
namespace {

constexpr float kExcluded = -INFINITY;
constexpr float kMinTotal = 1e-20f;  // as in DeepSeek's own code

void softmax(float* x, int size) {
  const float max = *std::max_element(x, x + size);
  float total = 0;
  for (int i = 0; i < size; ++i) {
    x[i] = std::exp(x[i] - max);
    total += x[i];
  }
  for (int i = 0; i < size; ++i) {
    x[i] /= total;
  }
}

// Returns the index of the largest, and excludes it.
int take_best(float* scores, int size) {
  float* best = std::max_element(scores, scores + size);
  *best = kExcluded;
  return best - scores;
}

void keep_top_groups(const Router& router, float* scores) {
  const int group_size = router.experts / router.groups;
  std::vector<float> group_scores(router.groups);
  for (int group = 0; group < router.groups; ++group) {
    float best[2] = {};
    const float* first = scores + group * group_size;
    std::partial_sort_copy(first, first + group_size, best, best + 2, std::greater<float>());
    group_scores[group] = best[0] + best[1];
  }
  for (int taken = 0; taken < router.top_groups; ++taken) {
    take_best(group_scores.data(), router.groups);
  }
  for (int group = 0; group < router.groups; ++group) {
    if (group_scores[group] != kExcluded) {
      std::fill_n(scores + group * group_size, group_size, kExcluded);
    }
  }
}

}  // namespace

void Router::choose(float* logits, int64_t* topk_ids, float* topk_weights) const {
  float* scores = logits;
  if (is_sigmoid) {
    std::transform(logits, logits + experts, scores, sigmoid);
  } else {
    softmax(scores, experts);
  }

  thread_local std::vector<float> buffer;
  float* choice_scores = grow_to(buffer, experts);
  for (int expert = 0; expert < experts; ++expert) {
    choice_scores[expert] = scores[expert] + (choice_bias ? choice_bias[expert] : 0);
  }
  if (top_groups < groups) {
    keep_top_groups(*this, choice_scores);
  }

  float total = kMinTotal;
  for (int k = 0; k < top_k; ++k) {
    topk_ids[k] = take_best(choice_scores, experts);
    topk_weights[k] = scores[topk_ids[k]];
    total += topk_weights[k];
  }
  for (int k = 0; k < top_k; ++k) {
    topk_weights[k] *= renormalizes ? multiplier / total : multiplier;
  }
}

}  // namespace snugfit
