// AVX2, as on a Zen 3 or a Haswell.
#include "x86/ymm.h"

namespace snugfit {
namespace {

#include "x86/dot_by_pairs.h"
#include "../loops/all.h"
#include "../loops/product.h"

}  // namespace

const Kernels avx2_kernels = with_int16_products(make_kernels("avx2"));

}  // namespace snugfit
