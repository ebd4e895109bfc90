// The set that runs anywhere.
#include "kernels/sets.h"

#define FLP_LANES 4
#define FLP_PRIMITIVES "kernels/simd/portable.h"

#include "kernels/generic/floating_family.h"
#include "kernels/generic/integer_attention.h"
#include "kernels/generic/integer_family.h"
#include "kernels/generic/store_family.h"

namespace fakelowp {
namespace {

struct Portable {
  static constexpr Tuning kBytes = {.tile = {2, 1}, .products_per_cycle = 3};
  static constexpr Tuning kRotated = kBytes;
  static constexpr Tuning kWords = {.tile = {2, 1}, .products_per_cycle = 1.5};
  static constexpr Tuning kBands = {.tile = {1, 1}, .products_per_cycle = 3};
  static constexpr Tuning kPairs = {.tile = {2, 1}, .products_per_cycle = 3};
  static constexpr int kSparseAccumulators = 8;
  static constexpr double kSparseProductsPerCycle = 3;

  static constexpr Tuning kFloats = {.tile = {2, 1}, .products_per_cycle = 0.3};
  static constexpr Tuning kHalfSums = {.tile = {1, 1}, .products_per_cycle = 0.05};
  static constexpr Tuning kTensorCore = {.tile = {1, 1}, .products_per_cycle = 0.5};
  static constexpr Tuning kAttention = {.tile = {2, 1}, .products_per_cycle = 1.5};
};

}  // namespace

KernelSet portable_kernels() {
  return {"portable", integer_kernels<Portable>(), floating_kernels<Portable>(), store_kernels(),
          attention_kernels<Portable>()};
}

}  // namespace fakelowp
