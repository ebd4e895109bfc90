// NEON with the dot-product instructions.
#include "kernels/sets.h"

#ifdef FAKELOWP_HAS_NEON_DOT

#include "kernels/neon/primitives.h"

namespace fakelowp {
namespace {

FLP_INLINE U32 dot_bytes(U32 sums, U32 x, ByteWeights w) {
#ifdef __ARM_FEATURE_DOTPROD
  sums = as<U32>(vdotq_s32(as<int32x4_t>(sums), as<int8x16_t>(x), w));
#else
  // Older Clang offers the intrinsic only if the whole file is built for it.
  asm(".arch armv8.4-a\n\tsdot %0.4s, %1.16b, %2.16b" : "+w"(sums) : "w"(x), "w"(w));
#endif
  return sums;
}

}  // namespace
}  // namespace fakelowp

#include "kernels/tiles/table.h"

namespace fakelowp {
extern constinit const KernelSet kNeonDotKernels = make_kernel_set("neon_dot");
}  // namespace fakelowp

#endif
