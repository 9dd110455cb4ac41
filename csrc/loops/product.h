// Float matrices multiplied in int16, which AVX2 does faster. Each line has a scale for every kDepth values.
#pragma once

constexpr float kLargestLevel = 4095;  // kDepth products of two of these fit in int32

void pack_lines(const float* x, Lines* out) {
  for (int line = 0; line < kLines; line += kLanes, x += kLanes) {
    Ints largest = {};  // as integers, so that NaN reaches the scale
    for (int k = 0; k < kDepth; ++k) {
      const Ints magnitude = load<Ints>(x + k * kLines) & 0x7fffffff;
      largest = magnitude > largest ? magnitude : largest;
    }
    const Floats scale = (Floats)largest / kLargestLevel, inverse = select(scale > 1e-37f, 1.f / scale, Floats{});
    store(out->scales + line, scale);
    for (int k = 0; k < kDepth; k += 2) {
      const auto level = [&](int at) { return (Words)(load<Floats>(x + at * kLines) * inverse + kRounder); };
      store(&out->pairs[k / 2][line], (level(k) & 0xffff) | level(k + 1) << 16);
    }
  }
}

void add_lines(const Lines& a, const Lines& b, float* sums) {
  constexpr int R = 6, C = 2;
  for (int row = 0; row < kLines; row += R) {
    for (int column = 0; column < kLines; column += C * kLanes) {
      Ints dots[R][C] = {};
      _Pragma("GCC unroll 2") for (int k = 0; k < kDepth / 2; ++k) {
        Ints others[C];
        UNROLLED for (int c = 0; c < C; ++c) others[c] = load<Ints>(&b.pairs[k][column + c * kLanes]);
        UNROLLED for (int r = 0; r < R; ++r) UNROLLED for (int c = 0; c < C; ++c)
          dots[r][c] = add_pairs(dots[r][c], a.pairs[k][row + r] + Ints{}, others[c]);
      }
      UNROLLED for (int r = 0; r < R; ++r) UNROLLED for (int c = 0; c < C; ++c) {
        float* sum = sums + (row + r) * kLines + column + c * kLanes;
        const Floats scale = load<Floats>(b.scales + column + c * kLanes) * a.scales[row + r];
        store(sum, load<Floats>(sum) + __builtin_convertvector(dots[r][c], Floats) * scale);
      }
    }
  }
}
