// NEON with the dot-product instructions, which only the integer kernels can use.
#include "kernels/sets.h"

#ifdef FAKELOWP_HAS_NEON_DOT

#define FLP_LANES 4
#define FLP_PRIMITIVES "kernels/simd/neon_dot.h"
#ifdef __clang__
#define FLP_TARGET "dotprod"
#endif

#include "kernels/generic/integer_family.h"

namespace fakelowp {
namespace {

// The rates are estimates from instruction counts: this set has run only under emulation.
struct NeonDot {
  static constexpr Tuning kBytes = {.tile = {4, 1}, .products_per_cycle = 28};
  static constexpr Tuning kRotated = kBytes;
  static constexpr Tuning kWords = {.tile = {4, 1}, .products_per_cycle = 4};
  static constexpr Tuning kBands = {.tile = {3, 1}, .products_per_cycle = 22};
  static constexpr Tuning kPairs = {.tile = {4, 1}, .products_per_cycle = 6};
  static constexpr int kSparseAccumulators = 16;
  static constexpr double kSparseProductsPerCycle = 14;
};

}  // namespace

KernelSet neon_dot_kernels() {
  KernelSet set = neon_kernels();
  set.name = "neon_dot";
  set.integer = integer_kernels<NeonDot>();
  return set;
}

}  // namespace fakelowp

#endif
