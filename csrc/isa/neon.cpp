// NEON with dot products, as on a Graviton 2 or an Apple M1.
#include "arm/neon.h"

namespace snugfit {
namespace {

#include "../loops/all.h"

}  // namespace

const Kernels neon_kernels = make_kernels("neon");

}  // namespace snugfit
