// The kernel sets that this compiler can build for this architecture.
#pragma once

#include "kernels/kernel_set.h"

#if defined(__x86_64__)
#define FAKELOWP_HAS_AVX2
#if __has_include(<avxvnniintrin.h>) && !defined(FAKELOWP_ASSEMBLER_LACKS_AVX_VNNI)
#define FAKELOWP_HAS_AVX_VNNI
#endif
#if __has_include(<avx512vnniintrin.h>)
#define FAKELOWP_HAS_AVX512
#endif
// Compilers and assemblers learned AMX together with AVX-VNNI.
#if defined(FAKELOWP_HAS_AVX_VNNI) && defined(FAKELOWP_HAS_AVX512) && defined(__linux__)
#define FAKELOWP_HAS_AMX
#endif
#elif defined(__aarch64__)
#define FAKELOWP_HAS_NEON
#if defined(__clang__) || __GNUC__ >= 8
#define FAKELOWP_HAS_NEON_DOT
#endif
#if defined(__clang__) || __GNUC__ >= 10
#define FAKELOWP_HAS_NEON_I8MM
#endif
#endif

namespace fakelowp {

KernelSet portable_kernels();
KernelSet avx2_kernels();
KernelSet avx_vnni_kernels();
KernelSet avx512bw_kernels();
KernelSet avx512_kernels();
KernelSet amx_kernels();
KernelSet neon_kernels();
KernelSet neon_dot_kernels();
KernelSet neon_i8mm_kernels();

// The native tester can supply the instructions of VNNI and AMX as plain functions over AVX2.
#ifdef FAKELOWP_EMULATE_VNNI
constexpr bool kEmulatesVnni = true;
#else
constexpr bool kEmulatesVnni = false;
#endif

}  // namespace fakelowp
