// Lets the compiler vectorize a plain loop with AVX2, where the processor has that. It is for work
// such as packing, which training repeats at each step, but which is not worth a kernel in each
// set.
#pragma once

#include "base/cpu_features.h"

namespace fakelowp {

#ifdef __x86_64__

// Only the inlined copy gets the new instructions, so no shared function does. Without FMA among
// them, the bits stay the same.
template <typename Loop>
[[gnu::target("avx2"), gnu::flatten]] auto run_with_avx2(const Loop& loop) {
  return loop();
}

template <typename Loop>
auto on_wide_vectors(const Loop& loop) {
  return cpu_has_avx2() ? run_with_avx2(loop) : loop();
}

#else

template <typename Loop>
auto on_wide_vectors(const Loop& loop) {
  return loop();
}

#endif

}  // namespace fakelowp
