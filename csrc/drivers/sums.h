// Sums along one axis, in the order that kRunningSums describes.
#pragma once

#include <cstdint>

#include "drivers/cpu.h"

namespace fakelowp {

// A contiguous array, as the sizes before an axis, along it and after it.
struct AxisShape {
  int64_t outer;
  int64_t count;
  int64_t inner;
};

// y is `outer` by `inner`. In float32, these are the sums of our norms.
void sum_along(const Cpu& cpu, const float* x, AxisShape shape, float* y);
void sum_along(const Cpu& cpu, const float* x, AxisShape shape, double* y);
void sum_along(const Cpu& cpu, const double* x, AxisShape shape, double* y);

}  // namespace fakelowp
