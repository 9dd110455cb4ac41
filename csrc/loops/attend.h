// Causal attention over a paged bf16 KV cache. Keys are stored transposed, so both products have one form.
#pragma once

// With few queries the loop waits on memory, so it asks ahead. The next page usually follows this one.
constexpr int kMaxPrefetchingQueries = 4;
constexpr int kCachePrefetchElements = 2048;

// out[r][0..kPageSize) += the sum over i < depth of a[r][i] * b[i][0..kPageSize), for each r < Rows.
template <int Rows>
INLINE void add_page_product(const float* a, int a_stride, const uint16_t* b, int b_stride, int depth, float* out,
                             int out_stride) {
  constexpr int kVectors = Rows <= 2 ? kPageSize / kLanes : 2;  // of each row, held in registers at a time
  for (int first = 0; first < kPageSize; first += kVectors * kLanes) {
    Floats sums[Rows][kVectors];
    UNROLLED for (int r = 0; r < Rows; ++r) {
      UNROLLED for (int v = 0; v < kVectors; ++v) {
        sums[r][v] = load<Floats>(out + r * out_stride + first + v * kLanes);
      }
    }
    for (int i = 0; i < depth; ++i) {
      if constexpr (Rows <= kMaxPrefetchingQueries) {
        __builtin_prefetch(b + i * b_stride + kCachePrefetchElements);
      }
      Floats b_row[kVectors];
      UNROLLED for (int v = 0; v < kVectors; ++v) {
        b_row[v] = from_bf16(b + i * b_stride + first + v * kLanes);
      }
      UNROLLED for (int r = 0; r < Rows; ++r) {
        UNROLLED for (int v = 0; v < kVectors; ++v) {
          sums[r][v] += a[r * a_stride + i] * b_row[v];
        }
      }
    }
    UNROLLED for (int r = 0; r < Rows; ++r) {
      UNROLLED for (int v = 0; v < kVectors; ++v) {
        store(out + r * out_stride + first + v * kLanes, sums[r][v]);
      }
    }
  }
}

// Replaces each score by softcap * tanh(score / softcap).
INLINE void apply_softcap(float* scores, int size, float softcap) {
  for (int i = 0; i < size; i += kLanes) {
    const Floats power = exponential(load<Floats>(scores + i) * (2 / softcap));
    store(scores + i, softcap - 2 * softcap / (power + 1.f));
  }
}

INLINE float max_of(const float* scores, int size) {
  Floats lane_max = load<Floats>(scores);
  for (int i = kLanes; i < size; i += kLanes) {
    const Floats x = load<Floats>(scores + i);
    lane_max = select(x > lane_max, x, lane_max);
  }
  float max = lane_max[0];
  for (int i = 1; i < kLanes; ++i) {
    max = lane_max[i] > max ? lane_max[i] : max;
  }
  return max;
}

// Turns scores[begin..end) into probabilities, and the rest of the row into zeros. A sink takes its share of them.
void softmax(float* scores, int size, int begin, int end, float softcap, const float* sink) {
  if (softcap > 0) {
    apply_softcap(scores, size, softcap);
  }
  for (int i = 0; i < begin; ++i) {
    scores[i] = -__builtin_inff();
  }
  for (int i = end; i < size; ++i) {
    scores[i] = -__builtin_inff();
  }

  float max_score = max_of(scores, size);
  Floats sums = {};
  if (sink) {
    max_score = *sink > max_score ? *sink : max_score;
    sums[0] = exponential(splat(*sink - max_score))[0];
  }
  for (int i = 0; i < size; i += kLanes) {
    const Floats x = exponential(load<Floats>(scores + i) - max_score);
    sums += x;
    store(scores + i, x);
  }
  const float factor = 1.f / sum_lanes(sums);
  for (int i = 0; i < size; ++i) {
    scores[i] *= factor;
  }
}

// Count steps down until it equals queries.count, so that the loops over queries have a constant length.
template <int Count = kMaxQueries>
void attend(const Queries& queries) {
  if constexpr (Count > 1) {
    if (queries.count < Count) {
      attend<Count - 1>(queries);
      return;
    }
  }

  const int begin = queries.first_visible[0] / kPageSize * kPageSize;
  const int end = queries.positions[Count - 1] + 1;
  const int row_size = (end - begin + kPageSize - 1) / kPageSize * kPageSize;

  __builtin_memset(queries.scores, 0, sizeof(float) * Count * row_size);
  for (int token = begin; token < end; token += kPageSize) {
    const uint16_t* keys = queries.keys + queries.pages[token / kPageSize] * queries.dim * kPageSize;
    float* scores = queries.scores + token - begin;
    add_page_product<Count>(queries.vectors, queries.dim, keys, kPageSize, queries.dim, scores, row_size);
  }

  for (int r = 0; r < Count; ++r) {
    float* scores = queries.scores + r * row_size;
    const float* sink = queries.sinks ? queries.sinks + r : nullptr;
    softmax(scores, row_size, queries.first_visible[r] - begin, queries.positions[r] + 1 - begin, queries.softcap,
            sink);
  }

  __builtin_memset(queries.out, 0, sizeof(float) * Count * queries.padded_dim);
  // Earlier slots of the first page may hold NaN, which a probability of zero would not cancel.
  for (int token = queries.first_visible[0]; token < end; token += kPageSize - token % kPageSize) {
    const int offset = token % kPageSize;
    const int page_tokens = min(kPageSize - offset, end - token);
    const int64_t slot = queries.pages[token / kPageSize] * kPageSize + offset;
    const uint16_t* values = queries.values + slot * queries.padded_dim;
    const float* probabilities = queries.scores + token - begin;
    for (int d = 0; d < queries.padded_dim; d += kPageSize) {
      add_page_product<Count>(probabilities, row_size, values + d, queries.padded_dim, page_tokens, queries.out + d,
                              queries.padded_dim);
    }
  }
}
