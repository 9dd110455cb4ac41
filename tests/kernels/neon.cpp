// Prints the largest relative difference of each NEON kernel from the portable one, which other tests hold to torch.
#include <cmath>
#include <cstdio>
#include <random>

#include "block.h"

using namespace snugfit;
using Floats = std::vector<float>;

std::mt19937 chance;

Floats normals(size_t size) {
  Floats values(size);
  for (float& value : values) value = std::normal_distribution<float>()(chance);
  return values;
}

template <class Run>
void compare(const char* name, size_t size, Run run) {
  Floats ours(size), theirs(size);
  run(Cpu{&neon_kernels, 1}, ours.data());
  run(Cpu{&portable_kernels, 1}, theirs.data());
  double error = 0, norm = 0;
  for (size_t i = 0; i < size; ++i) error += std::pow(ours[i] - theirs[i], 2), norm += std::pow(theirs[i], 2);
  std::printf("%s %g\n", name, std::sqrt(error / norm));
}

void compare_matmul(int bits, Extra extra, bool has_table, int tokens) {
  const int rows = 70, columns = 128;
  std::vector<uint8_t> codes(rows * columns), table(16), bytes(1 << 16);
  std::vector<uint16_t> scales(rows * 8);
  for (uint8_t& code : codes) code = chance();
  for (uint8_t& value : table) value = chance();
  for (uint16_t& scale : scales) scale = 0x3800 | (chance() & 0x87ff);
  const Floats x = normals(tokens * columns), multipliers = normals(rows), bias = normals(rows);
  const int runs_per_group = extra == Extra::kHalves ? 1 : 2;
  const Matrix matrix{bits, rows, columns, 4 / runs_per_group, runs_per_group, extra, bytes.data(),
                      has_table ? table.data() : nullptr, nullptr, multipliers.data(), bias.data()};
  matrix.fill({&portable_kernels, 1}, codes.data(), columns * bits / 8, scales.data());
  compare("matmul", tokens * rows, [&](const Cpu& cpu, float* out) { project(cpu, {matrix}, {x.data()}, tokens, {out}); });
}

int main() {
  for (int tokens : {1, 2, 5, 13}) {
    for (int bits = 2; bits <= 8; ++bits) compare_matmul(bits, bits % 2 ? Extra::kZeros : Extra::kNone, false, tokens);
    for (Extra extra : {Extra::kNone, Extra::kHalves}) compare_matmul(4, extra, true, tokens);
  }

  const Floats x = normals(40 * 240);
  compare("gate", 99, [&](const Cpu& cpu, float* out) { cpu.kernels->gate(&x[0], &x[99], 99, out); });
  compare("norm", 99, [&](const Cpu& cpu, float* out) { cpu.kernels->normalize(&x[0], &x[99], 1e-6f, 99, out); });

  std::vector<int64_t> places(40), starts{0, 40}, pages{0, 1};
  for (int i = 0; i < 40; ++i) places[i] = i;
  std::vector<uint16_t> keys(2 * kPage * 48), values(2 * kPage * 64);
  compare("attention", 40 * 3 * 48, [&](const Cpu& cpu, float* out) {
    attend(cpu, {3, 1, 48, 20, 0.2f, 5, 2, keys.data(), values.data()},
           {40, 1, 2, starts.data(), places.data(), places.data(), pages.data()}, x.data(), out);
  });
}
