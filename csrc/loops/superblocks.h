// Panels whose groups are superblocks (see Subscales in kernels.h).
#pragma once

// Reads the same subscale of every row.
struct SubscaleReader {
  const uint8_t* low_words;
  const uint8_t* high_words;  // the same, unless it straddles two words
  int shift;
  uint32_t mask;
  int lowest;

  INLINE SubscaleReader(const Subscales& subscales, const uint8_t* words, unsigned index) {
    const unsigned first_bit = index * subscales.bits;
    shift = first_bit % 32;
    low_words = words + first_bit / 32 * kWordBytes;
    high_words = shift + subscales.bits > 32 ? low_words + kWordBytes : low_words;
    mask = (1 << subscales.bits) - 1;
    lowest = subscales.lowest;
  }

  INLINE Floats at(int row) const {
    const Words low = load<Words>(low_words + 4 * row) >> shift;
    const Words high = load<Words>(high_words + 4 * row) << (-shift & 31);
    return __builtin_convertvector((Ints)((low | high) & mask) + lowest, Floats);
  }
};

// One superblock, as it is being read.
struct Superblock {
  alignas(64) float qparams[2][kPanelRows];  // what multiplies the subgroups' scales, and their mins
  const uint8_t* subscale_words;
  Stream stream;

  INLINE void open(const Panel& panel, const Stream& start) {
    stream = start;
    stream.take_qparams(panel, qparams);
    subscale_words = stream.next;
    for (int word = 0; word < panel.subscales.words; ++word) {
      stream.take<kWordBytes>();
    }
  }

  template <int Bits, int Subgroups, bool HasMins>
  INLINE void read_scales(const Panel& panel, int run, RunScales& out) const {
    // The tiles multiply by a code less the middle one, so the addend gives that back.
    constexpr float kMiddleCode = 1 << (Bits - 1);
    UNROLLED for (int part = 0; part < Subgroups; ++part) {
      const int index = run * Subgroups + part;
      const SubscaleReader scales(panel.subscales, subscale_words, index);
      const SubscaleReader mins(panel.subscales, subscale_words, panel.runs_per_group * Subgroups + index);
      UNROLLED for (int row = 0; row < kPanelRows; row += kLanes) {
        const Floats scale = scales.at(row) * load<Floats>(qparams[0] + row);
        store(out.scales[part] + row, scale);
        if constexpr (HasMins) {
          store(out.addends[part] + row, kMiddleCode * scale - mins.at(row) * load<Floats>(qparams[1] + row));
        }
      }
    }
  }
};

// As for_each_run. A superblock is long, so the two streams take turns after each run.
template <int Bits, int Subgroups, bool HasMins, class AddRun>
INLINE void for_each_superblock_run(const Panel& panel, const Run* activations, int tokens, AddRun add_run) {
  const Groups groups(panel);
  Superblock superblocks[2];
  RunScales scales;
  for (int turn = 0; turn < groups.half; ++turn) {
    const int streams = turn + groups.half < groups.count ? 2 : 1;
    for (int index = 0; index < streams; ++index) {
      superblocks[index].open(panel, groups.stream_from(turn + index * groups.half));
    }
    for (int run = 0; run < panel.runs_per_group; ++run) {
      NOT_UNROLLED for (int index = 0; index < streams; ++index) {
        Superblock& superblock = superblocks[index];
        const size_t group = turn + index * groups.half;
        const uint8_t* codes = superblock.stream.take<Bits * kWordBytes>();
        superblock.read_scales<Bits, Subgroups, HasMins>(panel, run, scales);
        add_run(codes, scales, activations + (group * panel.runs_per_group + run) * tokens);
      }
    }
  }
}

template <int Bits, class... Parts>
void multiply_integer_superblocks(const Panel& panel, const Run* activations, int tokens, float* sums) {
  constexpr int kDotBits = Bits < 4 ? 4 : Bits;
  constexpr bool kHasMins = (Parts::kHasAddends && ...);
  const auto add_run = [=](const uint8_t* codes, const RunScales& scales, const Run* runs) {
    add_integers<Bits, kDotBits, Parts...>(codes, scales, runs, tokens, sums);
  };
  for_each_superblock_run<Bits, sizeof...(Parts), kHasMins>(panel, activations, tokens, add_run);
}

void multiply_table_superblocks(const Panel& panel, const Run* activations, int tokens, float* sums) {
  alignas(16) uint8_t table[16];
  __builtin_memcpy(table, panel.table, sizeof table);
  const auto add_run = [&](const uint8_t* codes, const RunScales& scales, const Run* runs) {
    add_looked_up<WholeRun>(table, codes, scales, runs, tokens, sums);
  };
  for_each_superblock_run<4, 1, false>(panel, activations, tokens, add_run);
}

// Among GGUF's types, the width of the codes tells the rest. kernels/cpu/superblocks.py packs only these forms.
void multiply_superblocks(const Panel& panel, const Run* activations, int tokens, float* sums) {
  if (panel.table) {  // IQ4_XS
    multiply_table_superblocks(panel, activations, tokens, sums);
  } else if (panel.bits == 2) {  // Q2_K
    multiply_integer_superblocks<2, WithAddends<Half<0>>, WithAddends<Half<1>>>(panel, activations, tokens, sums);
  } else if (panel.bits == 3) {  // Q3_K
    multiply_integer_superblocks<3, Half<0>, Half<1>>(panel, activations, tokens, sums);
  } else if (panel.bits == 4) {  // Q4_K and Q4_1
    multiply_integer_superblocks<4, WithAddends<WholeRun>>(panel, activations, tokens, sums);
  } else if (panel.bits == 5) {  // Q5_K and Q5_1
    multiply_integer_superblocks<5, WithAddends<WholeRun>>(panel, activations, tokens, sums);
  } else {  // Q6_K
    multiply_integer_superblocks<6, Half<0>, Half<1>>(panel, activations, tokens, sums);
  }
}
