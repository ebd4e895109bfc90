// NEON with the int8 matrix instructions, which serve the products that have one scale for a row.
#include "kernels/sets.h"

#ifdef FAKELOWP_HAS_NEON_I8MM

#define FLP_LANES 4
#define FLP_PRIMITIVES "kernels/simd/neon_dot.h"
#ifdef __clang__
#define FLP_TARGET "dotprod,i8mm"
#endif

#include "kernels/arm/matrix_sums.h"
#include "kernels/generic/int8_tiles.h"

namespace fakelowp {

KernelSet neon_i8mm_kernels() {
  // The rate is an estimate from instruction counts: this set has run only under emulation.
  constexpr Tuning kBytes = {.tile = {6, 1}, .products_per_cycle = 80};
  KernelSet set = neon_dot_kernels();
  set.name = "neon_i8mm";
  set.integer.multiply_bytes = {multiply_sums<MatrixSums<kBytes.tile>>, kBytes};
  set.integer.multiply_rotated = {multiply_scaled<MatrixSums<kBytes.tile>>, kBytes};
  return set;
}

}  // namespace fakelowp

#endif
