// The kernel sets that this compiler can build for this architecture.
#pragma once

#include "kernels/kernel_set.h"

#if defined(__x86_64__)
#define FAKELOWP_HAS_AVX2
#if __has_include(<avx512vnniintrin.h>)
#define FAKELOWP_HAS_AVX512
#endif
#elif defined(__aarch64__)
#define FAKELOWP_HAS_NEON
#if defined(__clang__) || __GNUC__ >= 8
#define FAKELOWP_HAS_NEON_DOT
#endif
#endif

namespace fakelowp {

KernelSet portable_kernels();
KernelSet avx2_kernels();
KernelSet avx512_kernels();
KernelSet neon_kernels();
KernelSet neon_dot_kernels();

// The native tester can supply the AVX-512 intrinsics as plain functions over AVX2.
#ifdef FAKELOWP_EMULATE_AVX512
constexpr bool kEmulatesAvx512 = true;
#else
constexpr bool kEmulatesAvx512 = false;
#endif

}  // namespace fakelowp
