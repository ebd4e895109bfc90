// The dot products of contract.h without VNNI, for vectors of either width. Include it after
// avx2_common.h or avx512_common.h.
#pragma once

#include <immintrin.h>

#include "kernels/simd/contract.h"

FLP_BEGIN_SET_CODE

constexpr ByteEncoding byte_encoding() { return {.flip = 0x80, .adds_negative_weights = true}; }
constexpr bool prefers_pairs() { return true; }

#if FLP_LANES == 16
#define FLP_X86(name, ...) _mm512_##name(__VA_ARGS__)
#else
#define FLP_X86(name, ...) _mm256_##name(__VA_ARGS__)
#endif

// The addition is assembly, or GCC regroups the additions and copies sums between registers.
FLP_INLINE U32 dot_words(U32 sums, U32 a, U32 b) {
  const auto products = as<U32>(FLP_X86(madd_epi16, raw(a), raw(b)));
#ifdef FAKELOWP_EMULATE_VNNI
  sums += products;
#else
  asm volatile("vpaddd %1, %0, %0" : "+v"(sums) : "v"(products));
#endif
  return sums;
}

// vpmaddubsw saturates on uint8 by int8, but never on |w| by int8. So x is made signed, and is
// complemented where w is negative: |w| * ~x = w * x + w. (Negating it would fail at -128.)
struct ByteWeights {
  U32 magnitudes;
  U32 signs;
};

FLP_INLINE ByteWeights prepare_bytes(U32 weights) {
  return {as<U32>(FLP_X86(abs_epi8, raw(weights))), as<U32>(as<I8>(weights) < 0)};
}

FLP_INLINE U32 dot_bytes(U32 sums, U32 x, ByteWeights w) {
  return dot_words(sums, as<U32>(multiply_pairs(w.magnitudes, x ^ w.signs)), splat(0x00010001U));
}

FLP_END_SET_CODE
