// A panel times int8 activations: the walk over its groups and runs, for each kind of weight.
#pragma once

#include "streams.h"
#include "tiles.h"
#include "superblocks.h"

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

// For panels whose groups are not superblocks.
template <class Dot, class Codes, class... Parts>
void multiply_groups(const Panel& panel, const Run* activations, int tokens, float* sums) {
  constexpr int kRunBytes = Codes::kBits * kWordBytes;
  const Groups groups(panel);
  RunScales scales;
  for (int turn = 0; turn < groups.first_count; ++turn) {
    for (int group = turn; group < groups.count; group += groups.first_count) {
      Stream stream = groups.stream_from(group);
      const Run* runs = activations + size_t(group) * panel.runs_per_group * tokens;
      const uint8_t* codes = groups.start(group) + groups.header_bytes;
      stream.prefetch(groups.header_bytes);
      groups.read_qparams(group, scales.scales);
      if (panel.extra == Extra::kZeros) {
        add_zero_points(scales.scales[0], scales.scales[1], runs, panel.runs_per_group, tokens, sums);
      }
      for (int remaining = panel.runs_per_group; remaining != 0; --remaining) {
        add_run<Codes, Parts...>(Dot{}, stream.run(codes, kRunBytes, panel.table), scales, runs, tokens, sums);
        codes += kRunBytes;
        runs += tokens;
      }
    }
  }
}

template <int Bits, int DotBits>
constexpr auto multiply_integers = multiply_groups<Dot<DotBits>, Planes<Bits, DotBits>, WholeRun>;

// Each width has its own loop, so that every shift and mask is a constant.
constexpr Multiply kIntegersByBits[] = {multiply_integers<2, 4>, multiply_integers<3, 4>, multiply_integers<4, 4>,
                                        multiply_integers<5, 5>, multiply_integers<6, 8>, multiply_integers<7, 8>,
                                        multiply_integers<8, 8>};

template <int DotBits>
void multiply_looked_up(const Panel& panel, const Run* activations, int tokens, float* sums) {
  if (panel.extra == Extra::kHalves) {
    multiply_groups<Dot<DotBits>, LookedUp, Half<0>, Half<1>>(panel, activations, tokens, sums);
  } else {
    multiply_groups<Dot<DotBits>, LookedUp, WholeRun>(panel, activations, tokens, sums);
  }
}

// A table whose values fit 5 bits, as FP4's do, takes the quicker product.
void multiply_table(const Panel& panel, const Run* activations, int tokens, float* sums) {
  constexpr int kNarrowZero = 16;
  alignas(16) uint8_t narrow_table[16];
  bool is_narrow = true;
  for (int code = 0; code < 16; ++code) {
    narrow_table[code] = panel.table[code] - kByteZero + kNarrowZero;
    is_narrow = is_narrow && narrow_table[code] < 2 * kNarrowZero;
  }
  if (!is_narrow) {
    multiply_looked_up<8>(panel, activations, tokens, sums);
    return;
  }
  Panel narrow_panel = panel;
  narrow_panel.table = narrow_table;
  multiply_looked_up<5>(narrow_panel, activations, tokens, sums);
}

Multiply multiply_for(const Panel& panel) {
  if (panel.subscales.per_run != 0) {
    return panel.table ? multiply_iq4_xs : kSuperblocksByBits[panel.bits - kMinBits];
  }
  return panel.table ? multiply_table : kIntegersByBits[panel.bits - kMinBits];
}

void multiply(const Panel& panel, const Run* activations, int tokens, float* sums) {
  __builtin_memset(sums, 0, sizeof(float) * kPanelRows * tokens);
  multiply_for(panel)(panel, activations, tokens, sums);
}

void write_sums(const float* __restrict sums, int tokens, const PanelOutput& output) {
  const float* __restrict multipliers = output.multipliers;
  const float* __restrict bias = output.bias;
  const float residual_multiplier = output.residual_multiplier;
  const int rows = output.rows;
  for (int token = 0; token < tokens; ++token) {
    float* __restrict out = output.values + token * output.stride;
    for (int i = 0; i < rows; ++i) {
      const float result = sums[token * kPanelRows + i] * multipliers[i] + bias[i];
      out[i] = residual_multiplier != 0 ? out[i] + residual_multiplier * result : result;
    }
  }
}
