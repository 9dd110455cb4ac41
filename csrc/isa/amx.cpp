// AVX-512 with AMX's tiles for 16 tokens at a time, as on a Sapphire Rapids.
#include "x86/zmm_vnni.h"

namespace snugfit {
namespace {

struct alignas(64) TileConfig {
  uint8_t palette;
  uint8_t start_row;
  uint8_t reserved[14];
  uint16_t row_bytes[16];
  uint8_t rows[16];
};

// Tests give a header that does the same in software.
#ifndef SNUGFIT_AMX_INSTRUCTIONS
#define SNUGFIT_AMX_INSTRUCTIONS "x86/amx_instructions.h"
#endif
#include SNUGFIT_AMX_INSTRUCTIONS

#define SNUGFIT_HAS_MATRIX_UNIT
#include "../loops/all.h"
#include "../loops/product.h"

constexpr int kUnitTokens = 16;
constexpr int kPanelVectors = kPanelRows / kLanes;

// Tiles 0 to 3 hold the weights, 4 the activations, and 5 and 6 take turns with the sums.
constexpr int kActivationTile = 4;
constexpr int kFirstSumTile = 5;
constexpr TileConfig kTileConfig = {
    /*palette=*/1,
    /*start_row=*/0,
    /*reserved=*/{},
    /*row_bytes=*/{64, 64, 64, 64, kRunSize, 64, 64},
    /*rows=*/{kQuadsPerRun, kQuadsPerRun, kQuadsPerRun, kQuadsPerRun, kUnitTokens, kUnitTokens, kUnitTokens},
};

using UnitSums = Ints[kPanelVectors][kUnitTokens];

template <int Vector>
INLINE void multiply_vector(UnitSums& dots) {
  constexpr int kSumTile = kFirstSumTile + Vector % 2;
  zero_tile<kSumTile>();
  add_tile_product<kSumTile, kActivationTile, Vector>();
  store_tile<kSumTile>(dots[Vector], sizeof(Ints));
}

INLINE void multiply_tokens(const Run* runs, UnitSums& dots) {
  load_tile<kActivationTile>(runs->values, sizeof(Run));
  multiply_vector<0>(dots);
  multiply_vector<1>(dots);
  multiply_vector<2>(dots);
  multiply_vector<3>(dots);
}

template <class Dot, class Part>
INLINE int add_by_matrix_unit(const uint8_t* bytes, const RunScales& scales, const Run* runs, int tokens, float* sums) {
  if (Part::kQuads != kQuadsPerRun || tokens < kUnitTokens) {  // half a run would need tiles of another shape
    return 0;
  }
  load_tile<0>(bytes, kWordBytes);
  load_tile<1>(bytes + sizeof(Ints), kWordBytes);
  load_tile<2>(bytes + 2 * sizeof(Ints), kWordBytes);
  load_tile<3>(bytes + 3 * sizeof(Ints), kWordBytes);

  // The tiles work on the next tokens while the vector units scale the sums of these.
  const int steps = tokens / kUnitTokens;
  UnitSums dots[2];
  multiply_tokens(runs, dots[0]);
  for (int step = 0; step < steps; ++step) {
    if (step + 1 < steps) {
      multiply_tokens(runs + kUnitTokens, dots[(step + 1) % 2]);
    }
    for (int t = 0; t < kUnitTokens; ++t) {
      const Ints offset = Dot::start(Part::offset(runs[t]));
      const RunFactors factors = factors_of<Part>(runs[t]);
      UNROLLED for (int v = 0; v < kPanelVectors; ++v) {
        add_scaled<Part>(dots[step % 2][v][t] + offset, scales, factors, v * kLanes, sums + t * kPanelRows);
      }
    }
    runs += kUnitTokens;
    sums += kUnitTokens * kPanelRows;
  }
  return steps * kUnitTokens;
}

// torch's own kernels run on the same threads, and give the tiles other shapes.
void multiply_with_tiles(const Panel& panel, const Run* activations, int tokens, float* sums) {
  if (tokens < kUnitTokens) {
    multiply(panel, activations, tokens, sums);
    return;
  }
  configure_tiles(kTileConfig);
  multiply(panel, activations, tokens, sums);
  release_tiles();
}

constexpr Kernels with_tiles(Kernels kernels) {
  kernels.multiply = multiply_with_tiles;
  return kernels;
}

}  // namespace

const Kernels amx_kernels = with_tiles(with_int16_products(make_kernels("amx")));

}  // namespace snugfit
