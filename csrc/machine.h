// The instruction set and threads that a call runs on, and its scratch memory.
#pragma once
#include <cmath>
#include <vector>

#ifdef _OPENMP
#include <omp.h>
#endif

#include "kernels.h"

namespace snugfit {

struct Cpu {
  const Kernels* kernels;
  int threads;
};

inline int thread_index() {
#ifdef _OPENMP
  return omp_get_thread_num();
#else
  return 0;
#endif
}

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
