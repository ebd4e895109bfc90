// Compiles the code between FLP_BEGIN_SET_CODE and FLP_END_SET_CODE for one instruction set.
//
// Every kernel is written once, in generic/, and is compiled again by each set's source file. That
// file starts by defining three macros:
//
//   FLP_LANES        how many 32-bit lanes its vectors have: 4, 8 or 16
//   FLP_PRIMITIVES   the header that implements contract.h for it
//   FLP_TARGET       the instructions to turn on, if the compiler's default lacks them
//
// Without them, a header compiles as part of the portable set.
//
// The marked code lies in an anonymous namespace, so the linker cannot mix two sets. All includes
// must stay outside the marks: an inline function from a shared header, once compiled with AVX-512,
// can win at link time and crash an older CPU. For the same reason the build has no -march flag.
#pragma once

#ifndef FLP_PRIMITIVES
#define FLP_LANES 4
#define FLP_PRIMITIVES "kernels/simd/portable.h"
#endif

// Accumulators stay in registers only if all that touches them is inlined and unrolled.
#define FLP_INLINE [[gnu::always_inline]] inline
#ifdef FAKELOWP_SANITIZING
#define FLP_UNROLL  // instrumenting the unrolled loops would take minutes
#else
#define FLP_UNROLL _Pragma("GCC unroll 32")
#endif

// Where a tile fills the registers, unrolling only tempts the compiler to spill.
#define FLP_KEEP_LOOP _Pragma("GCC unroll 1")

#define FLP_PRAGMA(text) _Pragma(#text)
#if !defined(FLP_TARGET)
#define FLP_PUSH_TARGET(features)
#define FLP_POP_TARGET
#elif defined(__clang__)
#define FLP_PUSH_TARGET(features) \
  FLP_PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define FLP_POP_TARGET FLP_PRAGMA(clang attribute pop)
#else
#define FLP_PUSH_TARGET(features) FLP_PRAGMA(GCC push_options) FLP_PRAGMA(GCC target(features))
#define FLP_POP_TARGET FLP_PRAGMA(GCC pop_options)
#endif

#define FLP_BEGIN_SET_CODE                         \
  FLP_PUSH_TARGET(FLP_TARGET) namespace fakelowp { \
    namespace {
#define FLP_END_SET_CODE \
  }                      \
  }                      \
  FLP_POP_TARGET
