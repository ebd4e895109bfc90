// AVX-512 with VNNI, and the matrix unit of Sapphire Rapids and later for rotated products.
#include "kernels/sets.h"

#ifdef FAKELOWP_HAS_AMX

#define FLP_PRIMITIVES "kernels/simd/avx512.h"
#include "kernels/x86/avx512_target.h"
// The kernels have to come after those definitions.
#include "kernels/generic/int8_tiles.h"
#include "kernels/x86/amx_tiles.h"

FLP_BEGIN_SET_CODE

constexpr Tuning kRotated = {.tile = {kMatrixRows, 2}, .products_per_cycle = 400};
// So few rows wait for their weights in any case, and vectors need no setting up.
constexpr TileShape kThinTile = {6, 4};

void multiply_rotated(const ScaledArgs& args) {
  if (args.product.sums.rows <= kThinTile.rows) {
    return multiply_scaled<QuadSums<uint8_t, kThinTile>>(args);
  }
  multiply_on_matrix_unit(args);
}

FLP_END_SET_CODE

fakelowp::KernelSet fakelowp::amx_kernels() {
  KernelSet set = avx512_kernels();
  set.name = "amx";
  set.integer.multiply_rotated = {multiply_rotated, kRotated};
  return set;
}

#endif
