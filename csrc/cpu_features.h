#pragma once
#include "machine.h"

namespace snugfit {

// The instruction sets that this CPU has, fastest first.
const std::vector<const Kernels*>& supported_kernels();

}  // namespace snugfit
