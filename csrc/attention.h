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
  void* keys;    // [kv_heads][pages][dim][kPageSize]
  void* values;  // [kv_heads][pages][kPageSize][padded_dim]; null in MLA

  int chunk = 0;                 // of chunked attention; 0 for none
  const float* sinks = nullptr;  // [heads]; null for none
  int mla_rank = 0;              // in MLA, the values are so many elements of the keys
  bool is_fp8 = false;           // otherwise the cache is bfloat16
  float key_scale = 1;
  float value_scale = 1;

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

  int value_dim() const {
    return mla_rank ? mla_rank : dim;
  }

  size_t qkv_width() const {
    const int value_heads = mla_rank ? 0 : kv_heads;
    return size_t(heads + kv_heads + value_heads) * dim;
  }

  HeadCache head_cache(int kv_head) const {
    const size_t element_size = is_fp8 ? 1 : 2;
    const size_t offset = kv_head * pages * kPageSize * element_size;
    HeadCache cache;
    cache.keys = static_cast<char*>(keys) + offset * dim;
    cache.values = mla_rank ? nullptr : static_cast<char*>(values) + offset * padded_dim();
    cache.dim = dim;
    cache.value_dim = value_dim();
    cache.padded_dim = padded_dim();
    cache.is_fp8 = is_fp8;
    cache.key_scale = key_scale;
    cache.value_scale = value_scale;
    return cache;
  }
};

// Stores the keys and values of qkv [tokens][qkv_width], then fills out [tokens][heads * value_dim].
void attend(const Cpu& cpu, const Attention& attention, const BatchMetadata& metadata, const float* qkv, float* out);

}  // namespace snugfit
