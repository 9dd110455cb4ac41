// What every sublayer of a fused block has around it: it reads through an RMS norm, and adds to the residual stream.
#pragma once
#include <functional>

#include "../project.h"

namespace snugfit {

constexpr size_t kMaxSerialTokens = 4;  // so few are not worth waking the other threads

// All sublayers share three buffers. A pointer holds until its buffer is asked for again.
enum class Buffer { kFirst, kSecond, kThird };
float* scratch(Buffer buffer, size_t size);

// Sums so many floats at an address over the tensor-parallel ranks, in place.
using AllReduce = std::function<void(uintptr_t address, size_t size)>;

struct Residual {
  Norm input_norm;
  Norm output_norm;      // empty unless the block has sandwich norms
  float multiplier;      // of what is added
  AllReduce all_reduce;  // empty where this rank computes the whole output

  size_t hidden_size() const {
    return input_norm.weight.size();
  }

  // `run` adds the sublayer's output where it is told, which may be Buffer::kThird.
  void add(const Cpu& cpu, size_t tokens, float* hidden, const std::function<void(const Output&)>& run) const;

  // The same where the output is that of a last linear layer.
  void add(const Cpu& cpu, size_t tokens, float* hidden, const Matrices& layer, const Input& input) const;
};

}  // namespace snugfit
