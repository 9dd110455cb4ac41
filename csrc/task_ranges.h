// Shares numbered tasks between threads, so that each works through adjacent ones, whose weights it has prefetched.
#pragma once
#include <algorithm>
#include <atomic>
#include <cstdint>
#include <vector>

namespace snugfit {

// The first threads to join get equal ranges. One that runs out takes the later half of another's.
class TaskRanges {
 public:
  static constexpr int kNone = -1;

  TaskRanges(int tasks, int first_threads, int max_threads) : slots_(max_threads) {
    for (int thread = 0; thread < max_threads; ++thread) {
      const int begin = int64_t(tasks) * std::min(thread, first_threads) / first_threads;
      const int end = int64_t(tasks) * std::min(thread + 1, first_threads) / first_threads;
      slots_[thread].range.store({begin, end}, std::memory_order_relaxed);
    }
  }

  // Returns the calling thread's number.
  int join() {
    return joined_++;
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
  std::atomic<int> joined_{0};
};

}  // namespace snugfit
