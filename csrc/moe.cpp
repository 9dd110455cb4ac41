#include "moe.h"

#include <algorithm>

namespace snugfit {
namespace {

// Experts with few tokens run side by side, in batches that close once they have this many rows.
constexpr size_t kBatchRows = 64;

// An expert and the choices that name it. A choice is an index into the routing: token * top_k + k.
struct Assignment {
  const Expert* expert;
  const std::vector<int>* choices;
};

// Gathers a row for each choice, runs the experts on them, and adds the weighted results to the output.
void run_batch(const Cpu& cpu, const std::vector<Assignment>& batch, size_t batch_rows, const float* x,
               const Routing& routing, const Output& output) {
  const size_t hidden_size = batch[0].expert->gate_up[0].columns;
  size_t intermediate_size = 0;
  for (const auto& [expert, choices] : batch) {
    intermediate_size += choices->size() * total_rows(expert->gate_up);
  }
  thread_local std::vector<float> buffer;
  // The experts' outputs overwrite their inputs in these rows.
  float* const rows = grow_to(buffer, batch_rows * hidden_size + intermediate_size);

  std::vector<Projection> gate_up;
  std::vector<Projection> down;
  float* row = rows;
  float* intermediate = rows + batch_rows * hidden_size;
  for (const auto& [expert, choices] : batch) {
    const int tokens = choices->size();
    gate_up.push_back({&expert->gate_up, Input{row}, tokens, Output{intermediate}});
    down.push_back({&expert->down, Input::gated(intermediate, expert->activation), tokens, Output{row}});
    for (const int choice : *choices) {
      const int token = choice / routing.top_k;
      std::copy_n(x + token * hidden_size, hidden_size, row);
      row += hidden_size;
    }
    intermediate += tokens * total_rows(expert->gate_up);
  }
  project(cpu, gate_up);
  project(cpu, down);

  row = rows;
  for (const Assignment& assignment : batch) {
    for (const int choice : *assignment.choices) {
      const int token = choice / routing.top_k;
      float* out = output.rows + token * hidden_size;
      const float factor = output.residual_multiplier * routing.topk_weights[choice];
      for (size_t i = 0; i < hidden_size; ++i) {
        out[i] += factor * row[i];
      }
      row += hidden_size;
    }
  }
}

}  // namespace

void MoE::forward(const Cpu& cpu, const float* x, int tokens, const Routing& routing, const Output& output) const {
  std::vector<std::vector<int>> choices_by_expert(experts.size());
  for (int choice = 0; choice < tokens * routing.top_k; ++choice) {
    choices_by_expert[routing.topk_ids[choice]].push_back(choice);
  }

  std::vector<Assignment> batch;
  size_t batch_rows = 0;
  for (size_t index = 0; index < experts.size(); ++index) {
    const std::vector<int>& choices = choices_by_expert[index];
    const bool is_local = !experts[index].down.empty();
    if (choices.empty() || !is_local) {
      continue;
    }
    batch.push_back({&experts[index], &choices});
    batch_rows += choices.size();
    if (batch_rows >= kBatchRows) {
      run_batch(cpu, batch, batch_rows, x, routing, output);
      batch.clear();
      batch_rows = 0;
    }
  }
  if (!batch.empty()) {
    run_batch(cpu, batch, batch_rows, x, routing, output);
  }
}

}  // namespace snugfit
