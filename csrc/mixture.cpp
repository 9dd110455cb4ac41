#include "mixture.h"

#include <algorithm>
#include <cmath>

namespace snugfit {

void Router::route(const float* x, int size, int experts, int64_t* chosen, float* weights) const {
  thread_local std::vector<float> buffer;
  float* shares = at_least(buffer, experts);
  for (int expert = 0; expert < experts; ++expert) {
    const float* row = weight + size_t(expert) * size;
    float sum = 0;
#pragma omp simd reduction(+ : sum) simdlen(16)
    for (int i = 0; i < size; ++i) sum += x[i] * row[i];
    shares[expert] = sum;
  }
  const float largest = *std::max_element(shares, shares + experts);
  float all = 0, kept = 0;
  for (int expert = 0; expert < experts; ++expert) all += shares[expert] = std::exp(shares[expert] - largest);
  for (int k = 0; k < top_k; ++k) {
    chosen[k] = std::max_element(shares, shares + experts) - shares;
    kept += weights[k] = shares[chosen[k]];
    shares[chosen[k]] = -1;
  }
  for (int k = 0; k < top_k; ++k) weights[k] /= renormalizes ? kept : all;
}

void Mixture::forward(const Cpu& cpu, const float* x, int tokens, const Routing& routing, const Output& output) const {
  std::vector<std::vector<int>> choices(experts.size());  // places in the routing
  for (int place = 0; place < tokens * routing.top_k; ++place) choices[routing.chosen[place]].push_back(place);

  for (size_t index = 0; index < experts.size(); ++index) {
    const Expert& expert = experts[index];
    const std::vector<int>& own = choices[index];
    if (own.empty() || expert.down.empty()) continue;
    const size_t size = expert.gate_up[0].columns, count = own.size();
    thread_local std::vector<float> buffer;
    float* rows = at_least(buffer, count * (size + total_rows(expert.gate_up)));
    for (size_t i = 0; i < count; ++i) std::copy_n(x + own[i] / routing.top_k * size, size, rows + i * size);
    expert.forward(cpu, {rows}, count, rows + count * size, {rows});
    for (size_t i = 0; i < count; ++i) {
      float* out = output.rows + own[i] / routing.top_k * size;
      const float factor = output.residual * routing.weights[own[i]];
      for (size_t j = 0; j < size; ++j) out[j] += factor * rows[i * size + j];
    }
  }
}

}  // namespace snugfit
