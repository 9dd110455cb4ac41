// The instruction set and threads that a call runs on, and its scratch memory.
#pragma once
#include <cmath>
#include <vector>

#ifdef __linux__
#include <sched.h>
#endif

#include "kernels.h"

namespace snugfit {

constexpr size_t kStripeBytes = 1 << 21;

struct Cpu {
  const Kernels* kernels;
  int threads;
  // With several NUMA nodes, weights lie on them in stripes. See utils/numa.py.
  int nodes = 1;
  std::vector<int> node_of_each_cpu = {};

  int node_of(const void* weights) const {
    return reinterpret_cast<uintptr_t>(weights) / kStripeBytes % nodes;
  }

  int node_of_this_thread() const {
#ifdef __linux__
    const size_t cpu = nodes > 1 ? sched_getcpu() : 0;
    return cpu < node_of_each_cpu.size() ? node_of_each_cpu[cpu] : 0;
#else
    return 0;
#endif
  }
};

inline int ceil_div(int size, int divisor) {
  return (size + divisor - 1) / divisor;
}

inline float sigmoid(float x) {
  return 1 / (1 + std::exp(-x));
}

// Meant for thread_local buffers, which stop allocating once they have grown to fit the largest batch.
template <class T>
T* grow_to(std::vector<T>& buffer, size_t size) {
  if (buffer.size() < size) {
    buffer.resize(size);
  }
  return buffer.data();
}

}  // namespace snugfit
