#include "attention.h"

#include <algorithm>
#include <cmath>
#include <cstring>

namespace snugfit {
namespace {

constexpr uint16_t kBf16Nan = 0x7fc0;

// Rounds to nearest, with ties to even.
uint16_t to_bf16(float x) {
  if (std::isnan(x)) {
    return kBf16Nan;
  }
  uint32_t bits;
  std::memcpy(&bits, &x, sizeof bits);
  const uint32_t last_kept_bit = (bits >> 16) & 1;
  return (bits + 0x7fff + last_kept_bit) >> 16;
}

// Writes one KV head of every token to the cache.
void store_head(const Attention& attention, const BatchMetadata& metadata, int kv_head, const float* qkv) {
  const int dim = attention.dim;
  for (int token = 0; token < metadata.tokens; ++token) {
    const int64_t slot = metadata.slot_mapping[token];
    const size_t page = kv_head * attention.pages + slot / kPageSize;
    const size_t offset = slot % kPageSize;
    const float* key = qkv + token * attention.qkv_width() + (attention.heads + kv_head) * dim;
    const float* value = key + attention.kv_heads * dim;
    uint16_t* cached_key = attention.keys + page * dim * kPageSize + offset;
    uint16_t* cached_value = attention.values + (page * kPageSize + offset) * attention.padded_dim();
    for (int d = 0; d < dim; ++d) {
      cached_key[d * kPageSize] = to_bf16(key[d]);
    }
    for (int d = 0; d < dim; ++d) {
      cached_value[d] = to_bf16(value[d]);
    }
  }
}

// Up to kMaxQueries queries of one sequence. The queries of a KV head are numbered token * queries_per_kv + head.
struct Tile {
  int sequence;
  int first_query;
  int count;
};

std::vector<Tile> make_tiles(const BatchMetadata& metadata, int queries_per_kv) {
  std::vector<Tile> tiles;
  for (int sequence = 0; sequence < metadata.sequences; ++sequence) {
    const int begin = metadata.query_starts[sequence] * queries_per_kv;
    const int end = metadata.query_starts[sequence + 1] * queries_per_kv;
    for (int query = begin; query < end; query += kMaxQueries) {
      tiles.push_back({sequence, query, std::min(kMaxQueries, end - query)});
    }
  }
  return tiles;
}

void attend_tile(const Kernels& kernels, const Attention& attention, const BatchMetadata& metadata, int kv_head,
                 const Tile& tile, const float* qkv, float* out) {
  const int dim = attention.dim;
  const int padded_dim = attention.padded_dim();
  const int queries_per_kv = attention.queries_per_kv();
  const auto token_of = [&](int i) {
    return size_t((tile.first_query + i) / queries_per_kv);
  };
  const auto head_of = [&](int i) {
    return kv_head * queries_per_kv + (tile.first_query + i) % queries_per_kv;
  };

  thread_local std::vector<float> buffer;
  const size_t max_context = size_t(metadata.page_table_width) * kPageSize;
  float* vectors = grow_to(buffer, kMaxQueries * (2 * padded_dim + max_context));
  float* results = vectors + kMaxQueries * padded_dim;
  float* scores = results + kMaxQueries * padded_dim;

  int positions[kMaxQueries];
  int first_visible[kMaxQueries];
  float sinks[kMaxQueries];
  for (int i = 0; i < tile.count; ++i) {
    positions[i] = metadata.positions[token_of(i)];
    first_visible[i] = attention.first_visible(positions[i]);
    if (attention.sinks) {
      sinks[i] = attention.sinks[head_of(i)];
    }
    const float* query = qkv + token_of(i) * attention.qkv_width() + head_of(i) * dim;
    for (int d = 0; d < dim; ++d) {
      vectors[i * dim + d] = query[d] * attention.scale;
    }
  }

  const size_t first_slot = kv_head * attention.pages * kPageSize;
  Queries queries;
  queries.count = tile.count;
  queries.vectors = vectors;
  queries.positions = positions;
  queries.first_visible = first_visible;
  queries.sinks = attention.sinks ? sinks : nullptr;
  queries.pages = metadata.page_table + size_t(tile.sequence) * metadata.page_table_width;
  queries.keys = attention.keys + first_slot * dim;
  queries.values = attention.values + first_slot * padded_dim;
  queries.dim = dim;
  queries.padded_dim = padded_dim;
  queries.softcap = attention.softcap;
  queries.scores = scores;
  queries.out = results;
  kernels.attend(queries);

  for (int i = 0; i < tile.count; ++i) {
    std::copy_n(results + i * padded_dim, dim, out + (token_of(i) * attention.heads + head_of(i)) * dim);
  }
}

}  // namespace

void attend(const Cpu& cpu, const Attention& attention, const BatchMetadata& metadata, const float* qkv, float* out) {
  const std::vector<Tile> tiles = make_tiles(metadata, attention.queries_per_kv());

#pragma omp parallel num_threads(cpu.threads)
  {
#pragma omp for
    for (int kv_head = 0; kv_head < attention.kv_heads; ++kv_head) {
      store_head(attention, metadata, kv_head, qkv);
    }
#pragma omp for schedule(dynamic) nowait
    for (size_t task = 0; task < attention.kv_heads * tiles.size(); ++task) {
      const int kv_head = task / tiles.size();
      const Tile& tile = tiles[task % tiles.size()];
      attend_tile(*cpu.kernels, attention, metadata, kv_head, tile, qkv, out);
    }
  }
}

}  // namespace snugfit
