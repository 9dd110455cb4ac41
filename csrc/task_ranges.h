// Shares numbered tasks between threads, so that each works through adjacent ones, whose weights it has prefetched.
#pragma once
#include <atomic>
#include <cstdint>
#include <vector>

namespace snugfit {

// Each thread starts with an equal range. One that runs out takes the later half of another's.
class TaskRanges {
 public:
  static constexpr int kNone = -1;

  TaskRanges(int tasks, int threads) : slots_(threads) {
    for (int thread = 0; thread < threads; ++thread) {
      const int begin = int64_t(tasks) * thread / threads;
      const int end = int64_t(tasks) * (thread + 1) / threads;
      slots_[thread].range.store({begin, end}, std::memory_order_relaxed);
    }
  }

  // The task that `take` would give now, without stealing.
  int peek(int thread) const {
    const Range range = slots_[thread].range.load();
    return range.begin < range.end ? range.begin : kNone;
  }

  int take(int thread) {
    std::atomic<Range>& local = slots_[thread].range;
    Range range = local.load();
    while (range.begin < range.end) {
      if (local.compare_exchange_weak(range, {range.begin + 1, range.end})) {
        return range.begin;
      }
    }
    return steal(thread);
  }

 private:
  struct alignas(8) Range {
    int32_t begin;
    int32_t end;
  };

  struct alignas(64) Slot {
    std::atomic<Range> range;
  };

  int steal(int thread) {
    for (size_t distance = 1; distance < slots_.size(); ++distance) {
      std::atomic<Range>& victim = slots_[(thread + distance) % slots_.size()].range;
      Range range = victim.load();
      while (range.begin < range.end) {
        const int middle = range.begin + (range.end - range.begin) / 2;
        if (victim.compare_exchange_weak(range, {range.begin, middle})) {
          slots_[thread].range.store({middle + 1, range.end});
          return middle;
        }
      }
    }
    return kNone;
  }

  std::vector<Slot> slots_;
};

}  // namespace snugfit
