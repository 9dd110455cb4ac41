// Float matrices multiplied in int16, which x86 does twice as fast. Each row of a tile has a scale.
#pragma once

constexpr float kMaxLevel = 4095;  // kInt16TileDepth products of two of these fit in int32

void pack_int16_tile(const float* x, Int16Tile* out) {
  for (int row = 0; row < kInt16TileRows; row += kLanes) {
    Ints max_magnitude = {};  // as integers, so that NaN reaches the scale
    for (int k = 0; k < kInt16TileDepth; ++k) {
      const Ints magnitude = load<Ints>(x + k * kInt16TileRows) & kMagnitudeMask;
      max_magnitude = magnitude > max_magnitude ? magnitude : max_magnitude;
    }
    const Floats scale = (Floats)max_magnitude / kMaxLevel;
    const Floats inverse = select(scale > kMinScale, 1.f / scale, Floats{});
    store(out->scales + row, scale);
    for (int k = 0; k < kInt16TileDepth; k += 2) {
      const Words even = (Words)(load<Floats>(x + k * kInt16TileRows) * inverse + kRounder);
      const Words odd = (Words)(load<Floats>(x + (k + 1) * kInt16TileRows) * inverse + kRounder);
      store(&out->pairs[k / 2][row], (even & 0xffff) | (odd << 16));
    }
    x += kLanes;
  }
}

// sums[row of a][row of b] += their dot product.
void add_int16_product(const Int16Tile& a, const Int16Tile& b, float* sums) {
  // So many rows, and vectors of columns, are summed in registers at a time.
  constexpr int kRows = kProductRows;
  constexpr int kVectors = kProductVectors;
  for (int row = 0; row < kInt16TileRows; row += kRows) {
    for (int column = 0; column < kInt16TileRows; column += kVectors * kLanes) {
      Ints dots[kRows][kVectors] = {};
      UNROLLED_TWICE for (int k = 0; k < kInt16TileDepth / 2; ++k) {
        Ints b_pairs[kVectors];
        UNROLLED for (int v = 0; v < kVectors; ++v) {
          b_pairs[v] = load<Ints>(&b.pairs[k][column + v * kLanes]);
        }
        UNROLLED for (int r = 0; r < kRows; ++r) {
          UNROLLED for (int v = 0; v < kVectors; ++v) {
            dots[r][v] = add_pairs(dots[r][v], splat_int(a.pairs[k][row + r]), b_pairs[v]);
          }
        }
      }
      UNROLLED for (int r = 0; r < kRows; ++r) {
        UNROLLED for (int v = 0; v < kVectors; ++v) {
          float* sum = sums + (row + r) * kInt16TileRows + column + v * kLanes;
          const Floats scale = load<Floats>(b.scales + column + v * kLanes) * a.scales[row + r];
          store(sum, load<Floats>(sum) + __builtin_convertvector(dots[r][v], Floats) * scale);
        }
      }
    }
  }
}

constexpr Kernels with_int16_products(Kernels kernels) {
  kernels.pack_int16_tile = pack_int16_tile;
  kernels.add_int16_product = add_int16_product;
  return kernels;
}
