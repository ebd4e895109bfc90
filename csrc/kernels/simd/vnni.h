// The dot products of contract.h on VNNI, for vectors of either width.
#pragma once

#include "kernels/simd/contract.h"

FLP_BEGIN_SET_CODE

constexpr ByteEncoding byte_encoding() { return {.flip = 0, .adds_negative_weights = false}; }
constexpr bool prefers_pairs() { return false; }

// As assembly: with the intrinsics, GCC copies each accumulator in and out of another register.
// Unless told otherwise, an assembler picks AVX-512's encoding even for 256 bits.
#if defined(FAKELOWP_EMULATE_VNNI)
#define FLP_VNNI(name, sums, a, b) (sums) = emulated::name(sums, a, b)
#elif FLP_LANES == 16
#define FLP_VNNI(name, sums, a, b) asm(#name " %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b))
#else
#define FLP_VNNI(name, sums, a, b) asm("%{vex%} " #name " %2, %1, %0" : "+x"(sums) : "x"(a), "x"(b))
#endif

FLP_INLINE U32 dot_words(U32 sums, U32 a, U32 b) {
  FLP_VNNI(vpdpwssd, sums, a, b);
  return sums;
}

struct ByteWeights {
  U32 bytes;
};

FLP_INLINE ByteWeights prepare_bytes(U32 weights) { return {weights}; }

FLP_INLINE U32 dot_bytes(U32 sums, U32 x, ByteWeights w) {
  FLP_VNNI(vpdpbusd, sums, x, w.bytes);
  return sums;
}

FLP_END_SET_CODE
