// Prints the relative difference of each TESTED kernel from the portable one, which other tests compare with torch.
#include <algorithm>
#include <cmath>
#include <cstdio>
#include <numeric>
#include <random>

#include "attention.h"
#include "cpu_features.h"
#include "project.h"

using namespace snugfit;
using Floats = std::vector<float>;

// Panels are then read in one stream and in two, on any machine.
bool snugfit::is_recent_zen() {
  static int calls = 0;
  return ++calls % 3 == 0;
}

std::mt19937 rng;
const Kernels* tested;

Floats normals(size_t size) {
  Floats values(size);
  for (float& value : values) {
    value = std::normal_distribution<float>()(rng);
  }
  return values;
}

std::vector<uint8_t> random_bytes(size_t size) {
  std::vector<uint8_t> bytes(size);
  for (uint8_t& byte : bytes) {
    byte = rng();
  }
  return bytes;
}

template <class Kernel>
void compare(const char* name, size_t size, Kernel run) {
  Floats actual(size);
  Floats expected(size);
  run(Cpu{tested, 1}, actual.data());
  run(Cpu{&portable_kernels, 1}, expected.data());
  double error = 0;
  double norm = 0;
  for (size_t i = 0; i < size; ++i) {
    error += std::pow(actual[i] - expected[i], 2);
    norm += std::pow(expected[i], 2);
  }
  std::printf("%s %s %g\n", tested->name, name, std::sqrt(error / norm));
}

void compare_matmul(int bits, Extra extra, bool has_table, int tokens, int subgroups_per_run = 0) {
  constexpr int kRows = 70;
  constexpr int kColumns = 128;
  const std::vector<uint8_t> codes = random_bytes(kRows * kColumns);
  std::vector<uint8_t> table = random_bytes(16);
  if (tokens > 2) {  // a table of small values takes another product
    for (uint8_t& value : table) {
      value = kByteZero - 16 + value % 32;
    }
  }
  std::vector<uint16_t> qparams(kRows * 8);
  for (uint16_t& qparam : qparams) {
    qparam = 0x3800 | (rng() & 0x87ff);  // fp16 of either sign, from 0.5 to 2
  }
  std::vector<uint32_t> subscale_words(kRows * 4);
  std::generate(subscale_words.begin(), subscale_words.end(), rng);
  const Floats x = normals(tokens * kColumns);
  const Floats multipliers = normals(kRows);
  const Floats bias = normals(kRows);
  std::vector<uint8_t> panels(1 << 16);

  Matrix matrix{};
  matrix.bits = bits;
  matrix.rows = kRows;
  matrix.columns = kColumns;
  matrix.runs_per_group = extra == Extra::kHalves ? 1 : 2;
  matrix.groups = kColumns / kRunSize / matrix.runs_per_group;
  matrix.extra = extra;
  matrix.bytes = panels.data();
  matrix.table = has_table ? table.data() : nullptr;
  matrix.multipliers = multipliers.data();
  matrix.bias = bias.data();
  if (subgroups_per_run != 0) {
    matrix.subscales = {subgroups_per_run, /*bits=*/6, /*lowest=*/-32, /*words=*/2};
  }
  matrix.fill(Cpu{&portable_kernels, 1}, codes.data(), kColumns * bits / 8, qparams.data(), subscale_words.data());
  compare("matmul", tokens * kRows, [&](const Cpu& cpu, float* out) {
    project(cpu, {matrix}, Input{x.data()}, tokens, Output{out});
  });
}

void compare_activations(const Floats& x) {
  constexpr int kSize = 99;
  for (Activation activation : {Activation::kSilu, Activation::kGeluTanh, Activation::kSigmoid}) {
    compare("activate_and_mul", kSize, [&](const Cpu& cpu, float* out) {
      cpu.kernels->activate_and_mul(activation, &x[0], &x[kSize], kSize, out);
    });
  }
  compare("multiply_floats", 7 * 5, [&](const Cpu& cpu, float* out) {
    cpu.kernels->multiply_floats({&x[0], /*rows=*/5, kSize}, &x[5 * kSize], kSize, /*tokens=*/7, out, 5);
  });
  compare("rms_norm", kSize, [&](const Cpu& cpu, float* out) {
    cpu.kernels->rms_norm(&x[0], &x[kSize], 1e-6f, kSize, out);
  });
}

void compare_attention(const Floats& qkv, int tokens, bool is_fp8, int mla_rank) {
  Attention attention{};
  attention.heads = 3;
  attention.kv_heads = 1;
  attention.dim = 48;
  attention.window = 20;
  attention.scale = 0.2f;
  attention.softcap = 5;
  attention.pages = 2;
  attention.chunk = 27;
  attention.is_fp8 = is_fp8;
  attention.mla_rank = mla_rank;
  const Floats sinks = normals(attention.heads);
  attention.sinks = sinks.data();
  std::vector<uint16_t> keys(attention.pages * kPageSize * attention.dim);
  std::vector<uint16_t> values(attention.pages * kPageSize * attention.padded_dim());
  attention.keys = keys.data();
  attention.values = values.data();

  const std::vector<int64_t> query_starts{0, tokens};
  const std::vector<int64_t> page_table{0, 1};
  std::vector<int64_t> positions(tokens);
  std::iota(positions.begin(), positions.end(), 0);
  BatchMetadata metadata{};
  metadata.tokens = tokens;
  metadata.sequences = 1;
  metadata.page_table_width = page_table.size();
  metadata.query_starts = query_starts.data();
  metadata.positions = positions.data();
  metadata.slot_mapping = positions.data();
  metadata.page_table = page_table.data();

  compare("attention", tokens * attention.heads * attention.value_dim(), [&](const Cpu& cpu, float* out) {
    attend(cpu, attention, metadata, qkv.data(), out);
  });
}

void compare_all() {
  for (int tokens : {1, 2, 5, 13, 57}) {
    for (int bits = 2; bits <= 8; ++bits) {
      const Extra extra = bits % 2 == 1 ? Extra::kZeros : Extra::kNone;
      compare_matmul(bits, extra, /*has_table=*/false, tokens);
    }
    for (Extra extra : {Extra::kNone, Extra::kHalves}) {
      compare_matmul(4, extra, /*has_table=*/true, tokens);
    }
    // Q2_K to Q6_K, and IQ4_XS.
    compare_matmul(2, Extra::kMins, /*has_table=*/false, tokens, /*subgroups_per_run=*/2);
    compare_matmul(3, Extra::kNone, /*has_table=*/false, tokens, /*subgroups_per_run=*/2);
    compare_matmul(4, Extra::kMins, /*has_table=*/false, tokens, /*subgroups_per_run=*/1);
    compare_matmul(5, Extra::kMins, /*has_table=*/false, tokens, /*subgroups_per_run=*/1);
    compare_matmul(6, Extra::kNone, /*has_table=*/false, tokens, /*subgroups_per_run=*/2);
    compare_matmul(4, Extra::kNone, /*has_table=*/true, tokens, /*subgroups_per_run=*/1);
  }

  constexpr int kTokens = 40;
  constexpr int kQkvWidth = 240;
  const Floats x = normals(kTokens * kQkvWidth);
  compare_activations(x);
  for (bool is_fp8 : {false, true}) {
    compare_attention(x, kTokens, is_fp8, /*mla_rank=*/0);
    compare_attention(x, kTokens, is_fp8, /*mla_rank=*/30);
  }
}

int main() {
  for (const Kernels* kernels : {TESTED}) {
    tested = kernels;
    compare_all();
  }
}
