#include "mixture.h"

#include <algorithm>
#include <cmath>

namespace snugfit {
namespace {

constexpr size_t kRowsTogether = 64;  // experts with few tokens run side by side, up to about so many

// The choices of some experts: each is a place in the routing.
using Choices = std::vector<std::pair<const Expert*, const std::vector<int>*>>;

void run_together(const Cpu& cpu, const Choices& choices, size_t count, const float* x, const Routing& routing,
                  const Output& output) {
  const size_t size = choices[0].first->gate_up[0].columns, inner = total_rows(choices[0].first->gate_up);
  thread_local std::vector<float> buffer;
  float* const rows = at_least(buffer, count * (size + inner));
  std::vector<Projection> widening, narrowing;
  float *row = rows, *wide = rows + count * size;
  for (const auto& [expert, places] : choices) {
    const int tokens = places->size();
    widening.push_back({&expert->gate_up, {row}, tokens, {wide}});
    narrowing.push_back({&expert->down, {wide, nullptr, true}, tokens, {row}});
    for (const int place : *places) row = std::copy_n(x + place / routing.top_k * size, size, row);
    wide += tokens * inner;
  }
  project(cpu, widening);
  project(cpu, narrowing);
  row = rows;
  for (const auto& [expert, places] : choices) {
    for (const int place : *places) {
      float* out = output.rows + place / routing.top_k * size;
      const float factor = output.residual * routing.weights[place];
      for (size_t j = 0; j < size; ++j) out[j] += factor * row[j];
      row += size;
    }
  }
}

}  // namespace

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
  std::vector<std::vector<int>> places(experts.size());
  for (int place = 0; place < tokens * routing.top_k; ++place) places[routing.chosen[place]].push_back(place);

  Choices choices;
  size_t count = 0;
  for (size_t index = 0; index < experts.size(); ++index) {
    if (!places[index].empty() && !experts[index].down.empty()) {
      choices.push_back({&experts[index], &places[index]});
      count += places[index].size();
    }
    if (count >= kRowsTogether || (count && index + 1 == experts.size())) {
      run_together(cpu, choices, count, x, routing, output);
      choices.clear(), count = 0;
    }
  }
}

}  // namespace snugfit
