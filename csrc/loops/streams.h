// Where a panel's bytes lie, and how memory is asked for them in time.
#pragma once

constexpr int kWordBytes = 4 * kPanelRows;  // one word of each row of a panel
constexpr int kCacheLineBytes = 64;
constexpr int kFp16Bytes = 2;
// A core with AVX-512 uses codes up sooner, so it must ask further ahead. These suit a Zen 5 and a Zen 3.
constexpr int kPrefetchBytes = kLanes == 16 ? 4608 : 2304;

// The codes of one run, and as many bytes that are to be prefetched while they are read.
struct RunCodes {
  const uint8_t* bytes;
  const uint8_t* ahead;
  const uint8_t* table;  // if the codes index one

  // A run is read in Passes over its quads, and each step asks for its share: a core keeps up with a steady
  // trickle of prefetches far better than with a burst.
  template <int Bits, int Passes>
  INLINE void prefetch(int pass, int quad) const {
    constexpr int kPassBytes = Bits * kWordBytes / Passes;
    constexpr int kLines = (kPassBytes + kCacheLineBytes - 1) / kCacheLineBytes;
    UNROLLED for (int line = quad * kLines / kQuadsPerRun; line < (quad + 1) * kLines / kQuadsPerRun; ++line) {
      __builtin_prefetch(ahead + pass * kPassBytes + line * kCacheLineBytes);
    }
  }
};

// Keeps ahead of the reader of one half of a panel's groups.
// The two halves take turns: a core draws more from memory through two streams than through one.
struct Stream {
  const uint8_t* next;
  const uint8_t* end;
  // At its end, the second stream runs on into the next panel. The first skips to that one's middle.
  size_t skip;

  // Returns the next bytes, for the caller to prefetch.
  INLINE const uint8_t* advance(int size) {
    const uint8_t* ahead = next + (next >= end ? skip : 0);
    next += size;
    return ahead;
  }

  INLINE void prefetch(int size) {
    const uint8_t* ahead = advance(size);
    for (int i = 0; i < size; i += kCacheLineBytes) {
      __builtin_prefetch(ahead + i);
    }
  }
};

// The groups of a panel. The first stream has the first `half` of them.
struct Groups {
  const uint8_t* bytes;
  int count;
  int half;
  int qparam_bytes;
  int header_bytes;  // all that comes before a group's codes
  size_t group_bytes;

  INLINE explicit Groups(const Panel& panel) {
    bytes = panel.bytes;
    count = panel.runs / panel.runs_per_group;
    half = (count + 1) / 2;
    qparam_bytes = kFp16Bytes * (panel.extra == Extra::kNone ? kPanelRows : 2 * kPanelRows);
    header_bytes = qparam_bytes + panel.subscales.words * kWordBytes;
    group_bytes = header_bytes + size_t(panel.runs_per_group) * panel.bits * kWordBytes;
  }

  INLINE const uint8_t* start(int group) const {
    return bytes + group * group_bytes;
  }

  INLINE Stream stream_from(int group) const {
    const bool is_first = group < half;
    const size_t skip = is_first ? count * group_bytes : 0;
    return {start(group) + kPrefetchBytes, start(is_first ? half : count), skip};
  }

  // Converts a group's scales, and then its extras if it has any.
  INLINE void read_qparams(int group, float (*out)[kPanelRows]) const {
    for (int offset = 0; offset < qparam_bytes; offset += kFp16Bytes * kPanelRows) {
      UNROLLED for (int i = 0; i < kPanelRows; i += kLanes) {
        store(*out + i, from_fp16(start(group) + offset + kFp16Bytes * i));
      }
      ++out;
    }
  }
};
