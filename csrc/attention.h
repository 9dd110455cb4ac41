// Threaded attention for a batch of sequences over one layer's paged cache.
#pragma once
#include "machine.h"

namespace snugfit {

// The tokens of one step, sequence after sequence.
struct Step {
  int tokens, sequences, table_width;
  const int64_t* starts;     // [sequences + 1]
  const int64_t* positions;  // [tokens]
  const int64_t* slots;      // [tokens], page * kPage + place in the page
  const int64_t* table;      // [sequences][table_width] pages
};

struct Attention {
  int heads, kv_heads, dim, window;  // a window of 0 sees everything
  float scale, softcap;
  size_t pages;
  uint16_t* keys;    // bf16 [kv_heads][pages][dim][kPage]
  uint16_t* values;  // bf16 [kv_heads][pages][kPage][padded_dim]

  int padded_dim() const { return ceil_div(dim, kPage) * kPage; }
  size_t qkv_width() const { return size_t(heads + 2 * kv_heads) * dim; }
};

// Stores the keys and values of qkv [tokens][qkv_width], then fills out [tokens][heads * dim].
void attend(const Cpu& cpu, const Attention& attention, const Step& step, const float* qkv, float* out);

}  // namespace snugfit
