// contract.h on NEON with the dot-product instructions.
#pragma once

#include <arm_neon.h>

#include "kernels/simd/contract.h"
#include "kernels/simd/neon_common.h"

FLP_BEGIN_SET_CODE

// Older Clang offers the intrinsic only to a file that is built for it whole, so the instruction is
// written as assembly. GCC's assembler has to be told that it is allowed.
#if defined(__clang__)
#define FLP_ALLOW_SDOT ""
#else
#define FLP_ALLOW_SDOT ".arch armv8.2-a+dotprod\n\t"
#endif

FLP_INLINE U32 dot_bytes(U32 sums, U32 x, ByteWeights w) {
#ifdef __ARM_FEATURE_DOTPROD
  sums = as<U32>(vdotq_s32(as<int32x4_t>(sums), as<int8x16_t>(x), w.bytes));
#else
  asm(FLP_ALLOW_SDOT "sdot %0.4s, %1.16b, %2.16b" : "+w"(sums) : "w"(x), "w"(w.bytes));
#endif
  return sums;
}

FLP_END_SET_CODE
