// The primitives that are one instruction on AVX-512, and several on every other set.
#pragma once

#include "kernels/simd/contract.h"

FLP_BEGIN_SET_CODE

FLP_INLINE F32 to_float_toward_zero(I32 values) {
  const U32 magnitude = values < 0 ? -as<U32>(values) : as<U32>(values);
  // With the first bit that float32 drops cleared, rounding to nearest goes toward zero.
  const F32 truncated = to_float(as<I32>(magnitude & ~(magnitude >> 24)));
  return as<F32>(as<U32>(truncated) | (as<U32>(values) & 0x80000000U));
}

FLP_INLINE F32 magnitude_at_least(F32 values, F32 least) {
  return as<F32>(max(magnitude_bits(values), as<I32>(least)));
}

FLP_END_SET_CODE
