// Where a panel's bytes lie, and how memory is asked for them in time.
#pragma once

constexpr int kWordBytes = 4 * kPanelRows;  // one word of each row of a panel
constexpr int kCacheLineBytes = 64;
constexpr int kFp16Bytes = 2;
// A core with AVX-512 uses codes up sooner, so it must ask further ahead. These suit a Zen 5 and a Zen 3.
constexpr int kPrefetchBytes = kLanes == 16 ? 9216 : 4608;  // for all streams together

INLINE void prefetch_line(const uint8_t* line, bool is_transient) {
  if (is_transient) {
    __builtin_prefetch(line, /*for reading*/ 0, /*no locality*/ 0);
  } else {
    __builtin_prefetch(line);
  }
}

// The codes of one run, and as many bytes that are to be prefetched while they are read.
struct RunCodes {
  const uint8_t* bytes;
  const uint8_t* ahead;
  const uint8_t* table;  // if the codes index one
  bool is_transient;

  // A run is read in Passes over its quads, and each step asks for its share: a core keeps up with a steady
  // trickle of prefetches far better than with a burst.
  template <int Bits, int Passes>
  INLINE void prefetch(int pass, int quad) const {
    constexpr int kPassBytes = Bits * kWordBytes / Passes;
    constexpr int kLines = (kPassBytes + kCacheLineBytes - 1) / kCacheLineBytes;
    UNROLLED for (int line = quad * kLines / kQuadsPerRun; line < (quad + 1) * kLines / kQuadsPerRun; ++line) {
      prefetch_line(ahead + pass * kPassBytes + line * kCacheLineBytes, is_transient);
    }
  }
};

// Keeps ahead of the reader of a panel's groups, or of one half of them where two streams take turns.
struct Stream {
  const uint8_t* next;
  const uint8_t* end;
  // At its end, the last stream skips to the next panel, and the first of two to that one's middle.
  ptrdiff_t skip;
  bool is_transient;

  // Returns the next bytes, for the caller to prefetch.
  INLINE const uint8_t* advance(int size) {
    const uint8_t* ahead = next + (next >= end ? skip : 0);
    next += size;
    return ahead;
  }

  INLINE void prefetch(int size) {
    const uint8_t* ahead = advance(size);
    for (int i = 0; i < size; i += kCacheLineBytes) {
      prefetch_line(ahead + i, is_transient);
    }
  }

  INLINE RunCodes run(const uint8_t* codes, int size, const uint8_t* table) {
    return {codes, advance(size), table, is_transient};
  }
};

// The groups of a panel. The first stream has `first_count` of them, and a second the rest.
struct Groups {
  const uint8_t* bytes;
  int count;
  int first_count;
  int prefetch_bytes;
  int qparam_bytes;
  int header_bytes;  // all that comes before a group's codes
  size_t group_bytes;
  const uint8_t* next_panel;
  bool is_transient;

  INLINE explicit Groups(const Panel& panel) {
    bytes = panel.bytes;
    count = panel.runs / panel.runs_per_group;
    first_count = (count + panel.streams - 1) / panel.streams;
    prefetch_bytes = kPrefetchBytes / panel.streams;
    qparam_bytes = kFp16Bytes * (panel.extra == Extra::kNone ? kPanelRows : 2 * kPanelRows);
    header_bytes = qparam_bytes + panel.subscales.words * kWordBytes;
    group_bytes = header_bytes + size_t(panel.runs_per_group) * panel.bits * kWordBytes;
    next_panel = panel.next;
    is_transient = panel.is_transient;
  }

  INLINE const uint8_t* start(int group) const {
    return bytes + group * group_bytes;
  }

  INLINE Stream stream_from(int group) const {
    const bool is_last = group >= first_count || first_count == count;
    const ptrdiff_t skip = next_panel - start(is_last ? count : 0);
    return {start(group) + prefetch_bytes, start(is_last ? count : first_count), skip, is_transient};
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
