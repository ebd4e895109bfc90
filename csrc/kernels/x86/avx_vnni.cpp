// AVX2 with AVX-VNNI, which only the integer kernels can use.
#include "kernels/sets.h"

#ifdef FAKELOWP_HAS_AVX_VNNI

#define FLP_LANES 8
#define FLP_PRIMITIVES "kernels/simd/avx_vnni.h"
#ifdef FAKELOWP_EMULATE_VNNI
#define FLP_TARGET "avx2,fma,f16c"
#else
#define FLP_TARGET "avx2,fma,f16c,avxvnni"
#endif

#include "kernels/generic/integer_attention.h"
#include "kernels/generic/integer_family.h"

namespace fakelowp {
namespace {

// The rates are estimates from instruction counts.
struct AvxVnni {
  static constexpr Tuning kBytes = {.tile = {6, 1}, .products_per_cycle = 60};
  static constexpr Tuning kRotated = kBytes;
  static constexpr Tuning kWords = {.tile = {6, 1}, .products_per_cycle = 28};
  static constexpr Tuning kBands = {.tile = {3, 1}, .products_per_cycle = 42};
  static constexpr Tuning kPairs = {.tile = {4, 2}, .products_per_cycle = 40};
  static constexpr int kSparseAccumulators = 8;
  static constexpr double kSparseProductsPerCycle = 36;
  static constexpr Tuning kAttention = {.tile = {6, 1}, .products_per_cycle = 28};
};

}  // namespace

KernelSet avx_vnni_kernels() {
  KernelSet set = avx2_kernels();
  set.name = "avx_vnni";
  set.integer = integer_kernels<AvxVnni>();
  set.attention = attention_kernels<AvxVnni>();
  return set;
}

}  // namespace fakelowp

#endif
