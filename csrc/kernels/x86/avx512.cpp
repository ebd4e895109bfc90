// AVX-512 with VNNI.
#include "kernels/sets.h"

#ifdef FAKELOWP_HAS_AVX512

#define FLP_PRIMITIVES "kernels/simd/avx512.h"
#include "kernels/x86/avx512_target.h"
// The kernels have to come after those definitions.
#include "kernels/generic/floating_family.h"
#include "kernels/generic/integer_attention.h"
#include "kernels/generic/integer_family.h"
#include "kernels/generic/store_family.h"
#include "kernels/x86/narrow_row_panel.h"

namespace fakelowp {
namespace {

struct Avx512 {
  static constexpr Tuning kBytes = {.tile = {6, 4}, .products_per_cycle = 64};
  // It loads a quarter fewer weights than 6 by 4, and the usual batches are whole tiles.
  static constexpr Tuning kRotated = {.tile = {8, 3}, .products_per_cycle = 96};
  static constexpr Tuning kWords = {.tile = {6, 2}, .products_per_cycle = 32};
  static constexpr Tuning kBands = {.tile = {6, 2}, .products_per_cycle = 48};
  static constexpr Tuning kPairs = {.tile = {6, 4}, .products_per_cycle = 40};
  static constexpr int kSparseAccumulators = 16;
  static constexpr double kSparseProductsPerCycle = 36;

  static constexpr Tuning kFloats = {.tile = {6, 4}, .products_per_cycle = 16};
  static constexpr Tuning kHalfSums = {.tile = {6, 2}, .products_per_cycle = 3.5};
  static constexpr Tuning kTensorCore = {.tile = {6, 1}, .products_per_cycle = 3};
  // A short text has one panel of keys, and it takes eight sums to keep both multipliers busy.
  static constexpr Tuning kAttention = {.tile = {8, 2}, .products_per_cycle = 32};
};

}  // namespace

KernelSet avx512_kernels() {
  KernelSet set{"avx512", integer_kernels<Avx512>(), floating_kernels<Avx512>(), store_kernels(),
                attention_kernels<Avx512>()};
  set.integer.sparse_row_panel = sparse_row_panel_of_any_width<Avx512::kSparseAccumulators>;
  set.integer.most_gathered_rows = 1;
  return set;
}

}  // namespace fakelowp

#endif
