// Threaded attention for a batch of sequences over one layer's paged KV cache.
#pragma once
#include <algorithm>

#include "machine.h"

namespace snugfit {

// The tokens of one forward pass, sequence after sequence.
struct BatchMetadata {
  int tokens;
  int sequences;
  int page_table_width;
  const int64_t* query_starts;  // [sequences + 1]
  const int64_t* positions;     // [tokens]
  const int64_t* slot_mapping;  // [tokens], page * kPageSize + offset in the page
  const int64_t* page_table;    // [sequences][page_table_width]
};

// One layer's attention parameters and KV cache.
struct Attention {
  int heads;
  int kv_heads;
  int dim;
  int window;  // 0 for no sliding window
  float scale;
  float softcap;  // 0 for none
  size_t pages;
  uint16_t* keys;    // bf16 [kv_heads][pages][dim][kPageSize]
  uint16_t* values;  // bf16 [kv_heads][pages][kPageSize][padded_dim]

  int chunk = 0;                 // of chunked attention; 0 for none
  const float* sinks = nullptr;  // [heads]; null for none

  // The first position that a query at `position` attends to.
  int first_visible(int position) const {
    const int chunk_start = chunk ? position - position % chunk : 0;
    return window ? std::max(chunk_start, position + 1 - window) : chunk_start;
  }

  int queries_per_kv() const {
    return heads / kv_heads;
  }

  int padded_dim() const {
    return ceil_div(dim, kPageSize) * kPageSize;
  }

  size_t qkv_width() const {
    return size_t(heads + 2 * kv_heads) * dim;
  }
};

// Stores the keys and values of qkv [tokens][qkv_width], then fills out [tokens][heads * dim].
void attend(const Cpu& cpu, const Attention& attention, const BatchMetadata& metadata, const float* qkv, float* out);

}  // namespace snugfit
