// What the sets with 512-bit vectors define alike; see simd/target.h.
#pragma once

#define FLP_LANES 16
#ifdef FAKELOWP_EMULATE_VNNI
#define FLP_TARGET "avx2,fma,f16c"
#else
// VNNI is written as assembly. The compiler must not add any, since the float kernels also serve
// processors that lack it.
#define FLP_TARGET "avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl"
#endif

#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"  // GCC 12 warns about its own intrinsics
#endif
