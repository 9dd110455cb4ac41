// The instruction set and threads that a call runs on, and its scratch memory.
#pragma once
#include <vector>

#include "kernels.h"

namespace snugfit {

struct Cpu {
  const Kernels* kernels;
  int threads;
};

inline int ceil_div(int size, int step) { return (size + step - 1) / step; }

// Meant for thread_local buffers, which then stop allocating once they have seen the largest step.
template <class T>
T* at_least(std::vector<T>& buffer, size_t size) {
  if (buffer.size() < size) buffer.resize(size);
  return buffer.data();
}

}  // namespace snugfit
