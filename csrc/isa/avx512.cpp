// AVX-512 with VNNI, as on a Zen 4 or an Ice Lake.
#include "x86/zmm_vnni.h"

namespace snugfit {
namespace {

#include "../loops/all.h"
#include "../loops/product.h"

}  // namespace

const Kernels avx512_kernels = with_int16_products(make_kernels("avx512"));

}  // namespace snugfit
