// Panels whose groups are superblocks (see Subscales in kernels.h).
#pragma once

// One superblock, as it is being read.
struct Superblock {
  alignas(64) float qparams[2][kPanelRows];  // what multiplies the subgroups' scales, and their mins
  const uint8_t* subscale_words;
  const uint8_t* codes;
  Stream stream;

  INLINE void open(const Groups& groups, int group) {
    groups.read_qparams(group, qparams);
    subscale_words = groups.start(group) + groups.qparam_bytes;
    codes = groups.start(group) + groups.header_bytes;
    stream = groups.stream_from(group);
  }

  // Calls use(row, values) with the subscale at `index` of each vector of rows.
  template <class Use>
  INLINE void read_subscales(const Subscales subscales, unsigned index, Use use) const {
    const unsigned first_bit = index * subscales.bits;
    const uint8_t* words = subscale_words + first_bit / 32 * kWordBytes;
    const int shift = first_bit % 32;
    const uint32_t mask = (1 << subscales.bits) - 1;
    const auto to_floats = [=](Words bits) {
      return __builtin_convertvector((Ints)(bits & mask) + subscales.lowest, Floats);
    };
    if (shift + subscales.bits <= 32) {
      UNROLLED for (int row = 0; row < kPanelRows; row += kLanes) {
        use(row, to_floats(load<Words>(words + 4 * row) >> shift));
      }
      return;
    }
    UNROLLED for (int row = 0; row < kPanelRows; row += kLanes) {
      const Words low = load<Words>(words + 4 * row) >> shift;
      const Words high = load<Words>(words + kWordBytes + 4 * row) << (32 - shift);
      use(row, to_floats(low | high));
    }
  }

  template <class Part>
  INLINE void read_scales(const Panel& panel, int run, RunScales& out) const {
    constexpr int kSubgroups = kQuadsPerRun / Part::kQuads;
    const int index = run * kSubgroups + Part::kIndex;
    float* scales = out.scales[Part::kIndex];
    read_subscales(panel.subscales, index, [&](int row, Floats subscales) {
      store(scales + row, subscales * load<Floats>(qparams[0] + row));
    });
    if constexpr (Part::kHasMins) {
      read_subscales(panel.subscales, panel.runs_per_group * kSubgroups + index, [&](int row, Floats mins) {
        Floats addend = -mins * load<Floats>(qparams[1] + row);
        if constexpr (Part::kZeroCode != 0) {
          addend += float(Part::kZeroCode) * load<Floats>(scales + row);
        }
        store(out.addends[Part::kIndex] + row, addend);
      });
    }
  }
};

// A superblock is long, so two streams take turns after each run.
template <class Dot, class Codes, class... Parts>
void multiply_superblocks(const Panel& panel, const Run* activations, int tokens, float* sums) {
  constexpr int kRunBytes = Codes::kBits * kWordBytes;
  const Groups groups(panel);
  // The header is too long to prefetch at once, so each run takes a share.
  const int header_share = groups.header_bytes / panel.runs_per_group;
  Superblock superblocks[2];
  RunScales scales;
  for (int turn = 0; turn < groups.first_count; ++turn) {
    const int streams = turn + groups.first_count < groups.count ? 2 : 1;
    for (int index = 0; index < streams; ++index) {
      superblocks[index].open(groups, turn + index * groups.first_count);
    }
    for (int run = 0; run < panel.runs_per_group; ++run) {
      NOT_UNROLLED for (int index = 0; index < streams; ++index) {
        Superblock& superblock = superblocks[index];
        const size_t group = turn + index * groups.first_count;
        superblock.stream.prefetch(header_share);
        const RunCodes codes = superblock.stream.run(superblock.codes + run * kRunBytes, kRunBytes, panel.table);
        (superblock.read_scales<Parts>(panel, run, scales), ...);
        const Run* runs = activations + (group * panel.runs_per_group + run) * tokens;
        add_run<Codes, Parts...>(Dot{}, codes, scales, runs, tokens, sums);
      }
    }
  }
}

// Among GGUF's types, the width of the codes tells the rest. kernels/cpu/superblocks.py packs only these forms.
constexpr Multiply kSuperblocksByBits[] = {
    multiply_superblocks<Dot<4>, Planes<2>, WithMins<Half<0>>, WithMins<Half<1>>>,  // Q2_K
    multiply_superblocks<Dot<4>, Planes<3, 4>, Half<0>, Half<1>>,                   // Q3_K
    multiply_superblocks<Dot<4>, Planes<4>, WithMins<WholeRun>>,                    // Q4_K and Q4_1
    multiply_superblocks<Dot<5>, Planes<5>, WithMins<WholeRun, 16>>,                // Q5_K and Q5_1
    multiply_superblocks<Dot<6>, Planes<6>, Half<0>, Half<1>>,                      // Q6_K
};
constexpr Multiply multiply_iq4_xs = multiply_superblocks<Dot<8>, LookedUp, WholeRun>;
