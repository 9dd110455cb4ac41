// A panel times int8 activations: the walk over its groups and runs, for each kind of weight.
#pragma once

constexpr int kCacheLineBytes = 64;
constexpr int kFp16Bytes = 2;
// A core with AVX-512 uses codes up sooner, so it must ask further ahead. These suit a Zen 5 and a Zen 3.
constexpr int kPrefetchBytes = kLanes == 16 ? 4608 : 1152;

// Reads one half of a panel's groups, and prefetches as it goes.
// The two halves take turns: a core draws more from memory through two streams than through one.
struct Stream {
  const uint8_t* next;
  const uint8_t* end;
  // At its end, the second stream runs on into the next panel. The first skips to that one's middle.
  size_t skip;

  template <int Size>
  INLINE const uint8_t* take() {
    UNROLLED for (int i = 0; i < Size; i += kCacheLineBytes) {
      // Written as one expression, GCC gives each prefetch a constant offset. Split in two, it spills the offsets.
      __builtin_prefetch(next + kPrefetchBytes + (next + kPrefetchBytes >= end ? skip : 0) + i);
    }
    const uint8_t* taken = next;
    next += Size;
    return taken;
  }

  // Converts a group's scales, and then its extras if it has any.
  INLINE void take_qparams(const Panel& panel, float (*out)[kPanelRows]) {
    const int count = panel.extra == Extra::kNone ? 1 : 2;
    for (int index = 0; index < count; ++index) {
      const uint8_t* bytes = take<kFp16Bytes * kPanelRows>();
      UNROLLED for (int i = 0; i < kPanelRows; i += kLanes) {
        store(out[index] + i, from_fp16(bytes + kFp16Bytes * i));
      }
    }
  }
};

// Where the groups of a panel lie. The first stream has the first `half` of them.
struct Groups {
  const uint8_t* bytes;
  int count;
  int half;
  size_t group_bytes;

  INLINE explicit Groups(const Panel& panel) {
    const int qparams = panel.extra == Extra::kNone ? kPanelRows : 2 * kPanelRows;
    const size_t words = panel.subscales.words + size_t(panel.runs_per_group) * panel.bits;
    bytes = panel.bytes;
    count = panel.runs / panel.runs_per_group;
    half = (count + 1) / 2;
    group_bytes = kFp16Bytes * qparams + words * kWordBytes;
  }

  INLINE Stream stream_from(int group) const {
    const bool is_first = group < half;
    const int end_group = is_first ? half : count;
    const size_t skip = is_first ? count * group_bytes : 0;
    return {bytes + group * group_bytes, bytes + end_group * group_bytes, skip};
  }
};

// Adds what one group's zero points contribute.
void add_zero_points(const float* scales, const float* zeros, const Run* runs, int runs_per_group, int tokens,
                     float* sums) {
  for (int token = 0; token < tokens; ++token) {
    float activation_sum = 0;
    for (int run = 0; run < runs_per_group; ++run) {
      activation_sum += runs[run * tokens + token].sum;
    }
    UNROLLED for (int i = 0; i < kPanelRows; i += kLanes) {
      store(sums + i, load<Floats>(sums + i) + load<Floats>(scales + i) * load<Floats>(zeros + i) * activation_sum);
    }
    sums += kPanelRows;
  }
}

// Calls add_run(codes, scales, runs) for each run of the panel, and adds the zero points of each group.
template <int Bits, class AddRun>
INLINE void for_each_run(const Panel& panel, const Run* activations, int tokens, float* sums, AddRun add_run) {
  const Groups groups(panel);
  RunScales scales;
  for (int turn = 0; turn < groups.half; ++turn) {
    for (int group = turn; group < groups.count; group += groups.half) {
      Stream stream = groups.stream_from(group);
      const Run* runs = activations + size_t(group) * panel.runs_per_group * tokens;
      stream.take_qparams(panel, scales.scales);
      if (panel.extra == Extra::kZeros) {
        add_zero_points(scales.scales[0], scales.scales[1], runs, panel.runs_per_group, tokens, sums);
      }
      for (int remaining = panel.runs_per_group; remaining != 0; --remaining) {
        add_run(stream.take<Bits * kWordBytes>(), scales, runs);
        runs += tokens;
      }
    }
  }
}

// Bits steps down until it equals panel.bits, so that every shift and mask is a constant.
template <int Bits = 8>
void multiply_integers(const Panel& panel, const Run* activations, int tokens, float* sums) {
  if constexpr (Bits > 2) {
    if (panel.bits < Bits) {
      multiply_integers<Bits - 1>(panel, activations, tokens, sums);
      return;
    }
  }

  const auto add_run = [=](const uint8_t* codes, const RunScales& scales, const Run* runs) {
    if constexpr (Bits == 8) {
      add_tokens<Dot<8>, Bytes, WholeRun>(codes, scales, runs, tokens, sums);
    } else if constexpr (Bits > 5) {
      add_integers<Bits, 8, WholeRun>(codes, scales, runs, tokens, sums);
    } else {
      add_integers<Bits, Bits == 5 ? 5 : 4, WholeRun>(codes, scales, runs, tokens, sums);
    }
  };
  for_each_run<Bits>(panel, activations, tokens, sums, add_run);
}

void multiply_table(const Panel& panel, const Run* activations, int tokens, float* sums) {
  alignas(16) uint8_t table[16];
  __builtin_memcpy(table, panel.table, sizeof table);
  const auto add_run = [&](const uint8_t* codes, const RunScales& scales, const Run* runs) {
    if (panel.extra == Extra::kHalves) {
      add_looked_up<Half<0>, Half<1>>(table, codes, scales, runs, tokens, sums);
    } else {
      add_looked_up<WholeRun>(table, codes, scales, runs, tokens, sums);
    }
  };
  for_each_run<4>(panel, activations, tokens, sums, add_run);
}

#include "superblocks.h"

void multiply(const Panel& panel, const Run* activations, int tokens, float* sums) {
  __builtin_memset(sums, 0, sizeof(float) * kPanelRows * tokens);
  if (panel.subscales.per_run != 0) {
    multiply_superblocks(panel, activations, tokens, sums);
  } else if (panel.table) {
    multiply_table(panel, activations, tokens, sums);
  } else {
    multiply_integers(panel, activations, tokens, sums);
  }
}
