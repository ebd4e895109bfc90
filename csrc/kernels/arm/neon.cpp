// NEON without the dot-product instructions.
#include "kernels/sets.h"

#ifdef FAKELOWP_HAS_NEON

#include "kernels/simd/neon.h"

namespace fakelowp {
namespace {

FLP_INLINE U32 dot_bytes(U32 sums, U32 x, ByteWeights w) {
  const auto bytes = as<int8x16_t>(x);
  const int32x4_t low = vpaddlq_s16(vmull_s8(vget_low_s8(bytes), vget_low_s8(w)));
  return sums + as<U32>(vpaddq_s32(low, vpaddlq_s16(vmull_high_s8(bytes, w))));
}

}  // namespace
}  // namespace fakelowp

#include "kernels/generic/table.h"

namespace fakelowp {
extern constinit const KernelSet kNeonKernels = make_kernel_set("neon");
}  // namespace fakelowp

#endif
