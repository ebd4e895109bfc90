// contract.h on NEON without the dot-product instructions.
#pragma once

#include <arm_neon.h>

#include "kernels/simd/contract.h"
#include "kernels/simd/neon_common.h"

FLP_BEGIN_SET_CODE

FLP_INLINE U32 dot_bytes(U32 sums, U32 x, ByteWeights w) {
  const auto bytes = as<int8x16_t>(x);
  const int32x4_t low = vpaddlq_s16(vmull_s8(vget_low_s8(bytes), vget_low_s8(w.bytes)));
  return sums + as<U32>(vpaddq_s32(low, vpaddlq_s16(vmull_high_s8(bytes, w.bytes))));
}

FLP_END_SET_CODE
