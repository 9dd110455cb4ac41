// Packed weights times int8 activations. Each lane of a vector belongs to one weight row.
#pragma once

constexpr int kWordBytes = 4 * kPanel;
constexpr int kQuads = kRun / 4;
constexpr int kPrefetchBytes = 1152;

struct Bytes {
  static INLINE Ints quad(const uint8_t* codes, int index) { return load<Ints>(codes + index * kWordBytes); }
};

struct Nibbles {
  static INLINE Ints quad(const uint8_t* codes, int index) {
    return (Ints)(load<Words>(codes + index / 2 * kWordBytes) >> (index % 2 * 4) & 0x0f0f0f0f);
  }
};

// Adds one run of R activation rows to the sums of a whole panel.
template <class Dot, class Codes, int R>
INLINE void add_tile(const uint8_t* codes, const float* scales, const Run* runs, float* sums) {
  constexpr int C = Dot::vectors(R);
  _Pragma("GCC unroll 1") for (int first = 0; first < kPanel; first += C * kLanes) {
    Ints dots[R][C];
    UNROLLED for (int r = 0; r < R; ++r) UNROLLED for (int c = 0; c < C; ++c) dots[r][c] = Dot::start(runs[r].offset);
    UNROLLED for (int q = 0; q < kQuads; ++q) {
      Ints weights[C];
      UNROLLED for (int c = 0; c < C; ++c) weights[c] = Codes::quad(codes + 4 * (first + c * kLanes), q);
      UNROLLED for (int r = 0; r < R; ++r) {
        const Ints four = load<int32_t>(runs[r].values + 4 * q) + Ints{};
        UNROLLED for (int c = 0; c < C; ++c) dots[r][c] = Dot::step(dots[r][c], weights[c], four);
      }
    }
    UNROLLED for (int r = 0; r < R; ++r) UNROLLED for (int c = 0; c < C; ++c) {
      const int row = first + c * kLanes;
      const Floats dot = __builtin_convertvector(Dot::finish(dots[r][c]), Floats);
      float* sum = sums + r * kPanel + row;
      store(sum, load<Floats>(sum) + dot * (load<Floats>(scales + row) * runs[r].scale));
    }
    // Keeps the compiler from hoisting every broadcast out of this loop and spilling them.
    asm volatile("" ::: "memory");
  }
}

template <class Dot, class Codes, int R = kTileRows>
INLINE void add_rows(const uint8_t* codes, const float* scales, const Run* runs, int rows, float* sums) {
  for (; rows >= R; rows -= R, runs += R, sums += R * kPanel) add_tile<Dot, Codes, R>(codes, scales, runs, sums);
  if constexpr (R > 1)
    if (rows) add_rows<Dot, Codes, R - 1>(codes, scales, runs, rows, sums);
}

// Calls add(codes, scales, runs) for each run of the panel.
// The two halves of the panel take turns: a core draws more from memory through two streams than through one.
template <int Bits, class Add>
INLINE void for_each_run(const Panel& panel, const Run* activations, int rows, Add add) {
  constexpr int run_bytes = kPanel * kRun * Bits / 8;
  const int groups = panel.runs / panel.runs_per_group, half = (groups + 1) / 2;
  const size_t group_bytes = 2 * kPanel + size_t(panel.runs_per_group) * run_bytes;
  alignas(64) float scales[kPanel];
  for (int first = 0; first < half; ++first) {
    for (int group = first; group < groups; group += half) {
      const uint8_t* bytes = panel.bytes + group * group_bytes;
      const Run* runs = activations + size_t(group) * panel.runs_per_group * rows;
      UNROLLED for (int i = 0; i < 2 * kPanel; i += 64) __builtin_prefetch(bytes + kPrefetchBytes + i);
      UNROLLED for (int i = 0; i < kPanel; i += kLanes) store(scales + i, from_fp16(bytes + 2 * i));
      bytes += 2 * kPanel;
      for (int run = panel.runs_per_group; run--; bytes += run_bytes, runs += rows) {
        UNROLLED for (int i = 0; i < run_bytes; i += 64) __builtin_prefetch(bytes + kPrefetchBytes + i);
        add(bytes, scales, runs);
      }
    }
  }
}

void multiply(const Panel& panel, const Run* activations, int rows, float* sums) {
  __builtin_memset(sums, 0, sizeof(float) * kPanel * rows);
  if (panel.bits == 8) {
    for_each_run<8>(panel, activations, rows, [=](const uint8_t* codes, const float* scales, const Run* runs) {
      add_rows<Dot8, Bytes>(codes, scales, runs, rows, sums);
    });
  } else if (rows <= kTileRows) {
    for_each_run<4>(panel, activations, rows, [=](const uint8_t* codes, const float* scales, const Run* runs) {
      add_rows<Dot4, Nibbles>(codes, scales, runs, rows, sums);
    });
  } else {  // Several tiles read the same codes, so unpack them once.
    for_each_run<4>(panel, activations, rows, [=](const uint8_t* codes, const float* scales, const Run* runs) {
      alignas(64) uint8_t unpacked[kPanel * kRun];
      for (int i = 0; i < kWordBytes; i += sizeof(Ints))
        UNROLLED for (int q = 0; q < kQuads; ++q) store(unpacked + q * kWordBytes + i, Nibbles::quad(codes + i, q));
      add_rows<Dot4, Bytes>(unpacked, scales, runs, rows, sums);
    });
  }
}
