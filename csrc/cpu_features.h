#pragma once
#include "machine.h"

namespace snugfit {

// The instruction sets that this CPU has, fastest first.
const std::vector<const Kernels*>& supported_kernels();

// Whether a prefetch with no locality is as fast as another. It then leaves the caches to what is used again.
bool has_fast_transient_prefetch();

}  // namespace snugfit
