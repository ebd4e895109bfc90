// NEON with the dot-product instructions.
#include "kernels/sets.h"

#ifdef FAKELOWP_HAS_NEON_DOT

#include <arm_neon.h>

#include "kernels/simd/target.h"

// Older Clang offers the intrinsic only to a file that is built for it whole, so the instruction is
// written as assembly. Each assembler has its own way to be told that it is allowed.
#if defined(__clang__)
FLP_BEGIN_TARGET("dotprod")
#define FLP_ALLOW_SDOT ""
#else
#define FLP_ALLOW_SDOT ".arch armv8.2-a+dotprod\n\t"
#endif

#include "kernels/simd/neon.h"

namespace fakelowp {
namespace {

FLP_INLINE U32 dot_bytes(U32 sums, U32 x, ByteWeights w) {
#ifdef __ARM_FEATURE_DOTPROD
  sums = as<U32>(vdotq_s32(as<int32x4_t>(sums), as<int8x16_t>(x), w));
#else
  asm(FLP_ALLOW_SDOT "sdot %0.4s, %1.16b, %2.16b" : "+w"(sums) : "w"(x), "w"(w));
#endif
  return sums;
}

}  // namespace
}  // namespace fakelowp

#include "kernels/generic/table.h"

#if defined(__clang__)
FLP_END_TARGET
#endif

namespace fakelowp {
extern constinit const KernelSet kNeonDotKernels = make_kernel_set("neon_dot");
}  // namespace fakelowp

#endif
