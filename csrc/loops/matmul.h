// Packed weights times int8 activations. Each lane of a vector belongs to one weight row.
#pragma once

constexpr int kWordBytes = 4 * kPanel;
constexpr int kQuads = kRun / 4;
// A core with AVX-512 uses codes up sooner, so it must ask further ahead. These suit a Zen 5 and a Zen 3.
constexpr int kPrefetchBytes = kLanes == 16 ? 4608 : 1152;
constexpr uint32_t kEachByte = 0x01010101;

// Four columns of each row, one a byte. Zero is 8 in codes of up to 4 bits, and 128 in wider ones.
template <int Bits>
struct Planes {
  static INLINE Ints quad(const uint8_t* codes, int index) {
    Words bytes = {};
    int done = 0;
    UNROLLED for (int width = 8; width; width /= 2) {
      if (!(Bits & width)) continue;
      const Words plane = load<Words>(codes + (done + index * width / 8) * kWordBytes) >> (index * width % 8);
      bytes |= (plane & ((1 << width) - 1) * kEachByte) << done;
      done += width;
    }
    return (Ints)(bytes + ((Bits <= 4 ? 8 : 128) - (1 << (Bits - 1))) * kEachByte);
  }
};
using Bytes = Planes<8>;
using Nibbles = Planes<4>;

struct WholeRun {
  static constexpr int begin = 0, end = kQuads;
  static INLINE int32_t offset(const Run& run) { return run.offset; }
};

// These go only with Dot8, whose offsets are plain sums wherever it uses them.
template <int Index>
struct HalfRun {
  static constexpr int begin = Index * kQuads / 2, end = begin + kQuads / 2;
  static INLINE int32_t offset(const Run& run) { return Index ? (uint32_t)run.offset - run.first_half : run.first_half; }
};

// Adds one run of R activation rows to the sums of a whole panel.
template <class Dot, class Codes, class Part, int R>
INLINE void add_tile(const uint8_t* codes, const float* scales, const Run* runs, float* sums) {
  constexpr int C = Dot::vectors(R);
  _Pragma("GCC unroll 1") for (int first = 0; first < kPanel; first += C * kLanes) {
    Ints dots[R][C];
    UNROLLED for (int r = 0; r < R; ++r) UNROLLED for (int c = 0; c < C; ++c)
      dots[r][c] = Dot::start(Part::offset(runs[r]));
    UNROLLED for (int q = Part::begin; q < Part::end; ++q) {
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

template <class Dot, class Codes, class Part = WholeRun, int R = kTileRows>
INLINE void add_rows(const uint8_t* codes, const float* scales, const Run* runs, int rows, float* sums) {
  for (; rows >= R; rows -= R, runs += R, sums += R * kPanel) add_tile<Dot, Codes, Part, R>(codes, scales, runs, sums);
  if constexpr (R > 1)
    if (rows) add_rows<Dot, Codes, Part, R - 1>(codes, scales, runs, rows, sums);
}

// One copy of the tiles serves every format that is unpacked first.
template <class Dot, class Part = WholeRun>
__attribute__((noinline)) void add_bytes(const uint8_t* bytes, const float* scales, const Run* runs, int rows,
                                         float* sums) {
  add_rows<Dot, Bytes, Part>(bytes, scales, runs, rows, sums);
}

// `scales` is followed by the extras.
void add_zero_points(const float* scales, const Run* runs, int count, int rows, float* sums) {
  for (int r = 0; r < rows; ++r, sums += kPanel) {
    float total = 0;
    for (int run = 0; run < count; ++run) total += runs[run * rows + r].sum;
    UNROLLED for (int i = 0; i < kPanel; i += kLanes)
      store(sums + i, load<Floats>(sums + i) + load<Floats>(scales + i) * load<Floats>(scales + kPanel + i) * total);
  }
}

// Calls add(codes, scales, runs) for each run of the panel.
// The two halves of the panel take turns: a core draws more from memory through two streams than through one.
template <int Bits, class Add>
INLINE void for_each_run(const Panel& panel, const Run* activations, int rows, float* sums, Add add) {
  constexpr int run_bytes = Bits * kWordBytes;
  const int groups = panel.runs / panel.runs_per_group, half = (groups + 1) / 2;
  const int numbers = panel.extra == Extra::kNone ? kPanel : 2 * kPanel;
  const size_t group_bytes = 2 * numbers + size_t(panel.runs_per_group) * run_bytes;
  alignas(64) float scales[2 * kPanel];
  for (int first = 0; first < half; ++first) {
    for (int group = first; group < groups; group += half) {
      const uint8_t* bytes = panel.bytes + group * group_bytes;
      // At the end of its half, the second stream runs on into the next panel. The first skips to that one's middle.
      const uint8_t* end = panel.bytes + (group < half ? half : groups) * group_bytes;
      const size_t skipped = group < half ? groups * group_bytes : 0;
      const auto ahead = [&] { return bytes + kPrefetchBytes + (bytes + kPrefetchBytes >= end ? skipped : 0); };
      const Run* runs = activations + size_t(group) * panel.runs_per_group * rows;
      for (float* out = scales; out < scales + numbers; out += kPanel, bytes += 2 * kPanel) {
        UNROLLED for (int i = 0; i < 2 * kPanel; i += 64) __builtin_prefetch(ahead() + i);
        UNROLLED for (int i = 0; i < kPanel; i += kLanes) store(out + i, from_fp16(bytes + 2 * i));
      }
      if (panel.extra == Extra::kZeros) add_zero_points(scales, runs, panel.runs_per_group, rows, sums);
      for (int run = panel.runs_per_group; run--; bytes += run_bytes, runs += rows) {
        UNROLLED for (int i = 0; i < run_bytes; i += 64) __builtin_prefetch(ahead() + i);
        add(bytes, scales, runs);
      }
    }
  }
}

template <class Quad>
INLINE void unpack(const uint8_t* codes, uint8_t* bytes, Quad quad) {
  for (int i = 0; i < kWordBytes; i += sizeof(Ints))
    UNROLLED for (int q = 0; q < kQuads; ++q) store(bytes + q * kWordBytes + i, quad(codes + i, q));
}

template <int Bits = 8>
void multiply_integers(const Panel& panel, const Run* activations, int rows, float* sums) {
  if constexpr (Bits > 2)
    if (panel.bits < Bits) return multiply_integers<Bits - 1>(panel, activations, rows, sums);

  for_each_run<Bits>(panel, activations, rows, sums, [=](const uint8_t* codes, const float* scales, const Run* runs) {
    if constexpr (Bits == 8) return add_rows<Dot8, Bytes>(codes, scales, runs, rows, sums);
    if constexpr (Bits == 4)  // One tile reads each code once, and so unpacks in its registers.
      if (rows <= kTileRows) return add_rows<Dot4, Nibbles>(codes, scales, runs, rows, sums);
    alignas(64) uint8_t bytes[kPanel * kRun];
    unpack(codes, bytes, [](const uint8_t* at, int q) { return Planes<Bits>::quad(at, q); });
    (Bits <= 4 ? add_bytes<Dot4> : add_bytes<Dot8>)(bytes, scales, runs, rows, sums);
  });
}

void multiply_table(const Panel& panel, const Run* activations, int rows, float* sums) {
  alignas(16) uint8_t table[16];
  __builtin_memcpy(table, panel.table, sizeof table);
  for_each_run<4>(panel, activations, rows, sums, [&](const uint8_t* codes, const float* scales, const Run* runs) {
    alignas(64) uint8_t bytes[kPanel * kRun];
    unpack(codes, bytes, [&](const uint8_t* at, int q) { return look_up(table, Nibbles::quad(at, q)); });
    if (panel.extra != Extra::kHalves) return add_bytes<Dot8>(bytes, scales, runs, rows, sums);
    add_bytes<Dot8, HalfRun<0>>(bytes, scales, runs, rows, sums);
    add_bytes<Dot8, HalfRun<1>>(bytes, scales + kPanel, runs, rows, sums);
  });
}

void multiply(const Panel& panel, const Run* activations, int rows, float* sums) {
  __builtin_memset(sums, 0, sizeof(float) * kPanel * rows);
  (panel.table ? multiply_table : multiply_integers<>)(panel, activations, rows, sums);
}
