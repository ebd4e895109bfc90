// NEON without the dot-product instructions.
#include "kernels/sets.h"

#ifdef FAKELOWP_HAS_NEON

#define FLP_LANES 4
#define FLP_PRIMITIVES "kernels/simd/neon.h"

#include "kernels/generic/floating_family.h"
#include "kernels/generic/integer_attention.h"
#include "kernels/generic/integer_family.h"
#include "kernels/generic/store_family.h"

namespace fakelowp {
namespace {

// Each product of a pair has its own lane until the end, which takes half the instructions.
struct SplitPairSums {
  int32x4_t low = {};
  int32x4_t high = {};

  FLP_INLINE void add(U32 a, U32 b) {
    low = vmlal_s16(low, vget_low_s16(as<int16x8_t>(a)), vget_low_s16(as<int16x8_t>(b)));
    high = vmlal_high_s16(high, as<int16x8_t>(a), as<int16x8_t>(b));
  }
  FLP_INLINE U32 total() const { return as<U32>(vpaddq_s32(low, high)); }
};

// The rates are estimates from instruction counts: this set has run only under emulation.
struct Neon {
  static constexpr Tuning kBytes = {.tile = {4, 1}, .products_per_cycle = 6};
  static constexpr Tuning kRotated = kBytes;
  static constexpr Tuning kWords = {.tile = {4, 1}, .products_per_cycle = 4};
  static constexpr Tuning kBands = {.tile = {3, 1}, .products_per_cycle = 6};
  static constexpr Tuning kPairs = {.tile = {4, 1}, .products_per_cycle = 6};
  static constexpr int kSparseAccumulators = 16;
  static constexpr double kSparseProductsPerCycle = 5;

  static constexpr Tuning kFloats = {.tile = {6, 1}, .products_per_cycle = 6};
  static constexpr Tuning kHalfSums = {.tile = {3, 1}, .products_per_cycle = 1};
  static constexpr Tuning kTensorCore = {.tile = {2, 1}, .products_per_cycle = 1};
  static constexpr Tuning kAttention = {.tile = {3, 1}, .products_per_cycle = 6};
};

}  // namespace

KernelSet neon_kernels() {
  return {"neon", integer_kernels<Neon>(), floating_kernels<Neon>(), store_kernels(),
          attention_kernels<Neon, SplitPairSums>()};
}

}  // namespace fakelowp

#endif
