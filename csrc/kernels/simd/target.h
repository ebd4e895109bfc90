// Every kernel is written once, in this folder, over a few vector primitives. A set's file
//   1. includes this header, so that nothing shared is compiled for its instructions;
//   2. turns on its instructions, defines FLP_LANES and includes vector.h;
//   3. defines the primitives (portable/set.cpp documents them) and its tile shapes;
//   4. includes table.h.
// Steps 2 to 4 stay in an anonymous namespace, so the linker cannot mix two sets.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <type_traits>

#include "base/narrow_float.h"
#include "base/unaligned.h"
#include "kernels/kernel_set.h"

// Accumulators stay in registers only if all that touches them is inlined and unrolled.
#define FLP_INLINE [[gnu::always_inline]] inline
#ifdef FAKELOWP_SANITIZING
#define FLP_UNROLL  // instrumenting the unrolled loops would take minutes
#else
#define FLP_UNROLL _Pragma("GCC unroll 32")
#endif

#define FLP_PRAGMA(text) _Pragma(#text)
#if defined(__clang__)
#define FLP_BEGIN_TARGET(features) \
  FLP_PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define FLP_END_TARGET FLP_PRAGMA(clang attribute pop)
#else
#define FLP_BEGIN_TARGET(features) FLP_PRAGMA(GCC push_options) FLP_PRAGMA(GCC target(features))
#define FLP_END_TARGET FLP_PRAGMA(GCC pop_options)
#endif

namespace fakelowp {

// A register tile: rows of x by panels of the weight.
struct TileShape {
  int rows;
  int panels;
};

}  // namespace fakelowp
