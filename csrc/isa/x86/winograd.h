// Winograd's inner product (1968) for 4-bit weights: x1 w1 + x2 w2 = (x1 + w2)(x2 + w1) - x1 x2 - w1 w2.
// The last two terms are known for each token and for each row, so one product does the work of two.
// That pays on AMD's cores, which have four vector units that add and only two that multiply.
#pragma once

typedef uint8_t Bytes __attribute__((vector_size(4 * kLanes)));

constexpr int kMaxWinogradLevel = kByteZero - kNibbleZero;  // an activation plus a weight must fit a byte
constexpr int kMinWinogradTokens = 8;                       // with fewer, memory sets the speed
constexpr int kHalfQuads = kQuadsPerRun / 2;                // a run's first half is paired with its second

struct WinogradDot {};

INLINE Ints add_bytewise(Ints a, Ints b) {
  return (Ints)((Bytes)a + (Bytes)b);
}

// One run of two vectors of rows, which stays in registers for all tokens.
// One operand of VNNI is unsigned, so w2 carries an added 128, and x1 x2 becomes (x1 + 128) x2.
template <class Part>
struct WinogradRows {
  static constexpr int kVectors = 2;
  static constexpr int kPasses = kPanelRows / (kVectors * kLanes);

  Ints first[kHalfQuads][kVectors];
  Ints second[kHalfQuads][kVectors];
  Ints offsets[kVectors];
  Floats scales[kVectors];
  Floats addends[kVectors];

  INLINE WinogradRows(RunCodes codes, const RunScales& run_scales, int pass) {
    const Ints to_signed = splat_int(uint8_t(-kNibbleZero) * kEachByte);
    const Ints to_unsigned = splat_int((kByteZero - kNibbleZero) * kEachByte);
    UNROLLED for (int quad = 0; quad < kQuadsPerRun; ++quad) {
      codes.prefetch<4, kPasses>(pass, quad);
    }
    UNROLLED for (int v = 0; v < kVectors; ++v) {
      const int row = (pass * kVectors + v) * kLanes;
      Ints weight_products = {};
      UNROLLED for (int quad = 0; quad < kHalfQuads; ++quad) {
        first[quad][v] = add_bytewise(Planes<4>::quad(codes, row, quad), to_signed);
        second[quad][v] = add_bytewise(Planes<4>::quad(codes, row, kHalfQuads + quad), to_unsigned);
        weight_products = add_quads(weight_products, second[quad][v], first[quad][v]);
      }
      offsets[v] = -weight_products;
      scales[v] = load<Floats>(run_scales.scales[0] + row);
      addends[v] = Part::kHasMins ? load<Floats>(run_scales.addends[0] + row) : Floats{};
    }
  }

  template <int Tokens>
  INLINE void add_tile(const Run* runs, float* sums) const {
    Ints dots[Tokens][kVectors];
    UNROLLED for (int t = 0; t < Tokens; ++t) {
      UNROLLED for (int v = 0; v < kVectors; ++v) {
        dots[t][v] = offsets[v] + runs[t].winograd_offset;
      }
    }
    UNROLLED for (int quad = 0; quad < kHalfQuads; ++quad) {
      UNROLLED for (int t = 0; t < Tokens; ++t) {
        const Ints x1 = splat_int(load<int32_t>(runs[t].values + 4 * quad));
        const Ints x2 = splat_int(load<int32_t>(runs[t].values + 4 * (kHalfQuads + quad)));
        UNROLLED for (int v = 0; v < kVectors; ++v) {
          dots[t][v] = add_quads(dots[t][v], add_bytewise(x1, second[quad][v]), add_bytewise(x2, first[quad][v]));
        }
      }
    }
    UNROLLED for (int t = 0; t < Tokens; ++t) {
      const RunFactors factors = factors_of<Part>(runs[t]);
      UNROLLED for (int v = 0; v < kVectors; ++v) {
        float* out = sums + t * kPanelRows + v * kLanes;
        Floats sum = load<Floats>(out);
        if constexpr (Part::kHasMins) {
          sum += addends[v] * factors.sum;
        }
        store(out, sum + __builtin_convertvector(dots[t][v], Floats) * (scales[v] * factors.scale));
      }
    }
  }
};

template <class Codes, class Part>
INLINE void add_run(WinogradDot, RunCodes codes, const RunScales& scales, const Run* runs, int tokens, float* sums) {
  using Rows = WinogradRows<Part>;
  NOT_UNROLLED for (int pass = 0; pass < Rows::kPasses; ++pass) {
    const Rows rows(codes, scales, pass);
    float* pass_sums = sums + pass * Rows::kVectors * kLanes;
    int token = 0;
    NOT_UNROLLED for (; token + 2 <= tokens; token += 2) {
      rows.template add_tile<2>(runs + token, pass_sums + token * kPanelRows);
    }
    if (token < tokens) {
      rows.template add_tile<1>(runs + token, pass_sums + token * kPanelRows);
    }
  }
}

INLINE int32_t winograd_offset(const Run& run) {
  int32_t products = 0;
  NOT_UNROLLED for (int i = 0; i < kRunSize / 2; ++i) {
    products += uint8_t(run.values[i] + kByteZero) * run.values[kRunSize / 2 + i];
  }
  return -products;
}

void quantize_for_winograd(const float* x, int runs, Run* out, int stride) {
  quantize<kMaxWinogradLevel>(x, runs, out, stride);
  for (size_t run = 0; run < size_t(runs); ++run) {
    out[run * stride].winograd_offset = winograd_offset(out[run * stride]);
  }
}

void multiply_with_winograd(const Panel& panel, const Run* activations, int tokens, float* sums) {
  if (tokens < kMinWinogradTokens || panel.bits != 4 || panel.table) {
    multiply(panel, activations, tokens, sums);
    return;
  }
  __builtin_memset(sums, 0, sizeof(float) * kPanelRows * tokens);
  if (panel.subscales.per_run != 0) {
    multiply_superblocks<WinogradDot, Planes<4>, WithMins<WholeRun, kNibbleZero>>(panel, activations, tokens, sums);
  } else {
    multiply_groups<WinogradDot, Planes<4>, WholeRun>(panel, activations, tokens, sums);
  }
}

constexpr Kernels with_winograd(Kernels kernels) {
  kernels.quantize = quantize_for_winograd;
  kernels.multiply = multiply_with_winograd;
  return kernels;
}
