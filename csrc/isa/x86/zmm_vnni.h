// VNNI on vectors of 512 bits.
#pragma once
#include "zmm.h"

namespace snugfit {
namespace {

INLINE Ints add_quads(Ints sum, Ints unsigned_bytes, Ints signed_bytes) {
  return (Ints)_mm512_dpbusd_epi32((__m512i)sum, (__m512i)unsigned_bytes, (__m512i)signed_bytes);
}

INLINE Ints add_pairs(Ints sum, Ints a, Ints b) {
  return pinned((Ints)_mm512_dpwssd_epi32((__m512i)sum, (__m512i)a, (__m512i)b));
}

#include "dot_by_quads.h"

}  // namespace
}  // namespace snugfit
