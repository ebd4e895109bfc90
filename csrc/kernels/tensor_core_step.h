// One step of an NVIDIA matrix unit. docs/emulation.md describes it.
#pragma once

#include <algorithm>
#include <cstdint>

#include "base/matrix.h"
#include "kernels/floating_arguments.h"

namespace fakelowp {

constexpr int64_t kMostStepProducts = 32;

struct TensorCoreStep {
  int32_t products;        // G
  int32_t fraction_bits;   // F: kept below the largest exponent
  int32_t least_exponent;  // the floor of that exponent
  bool half_sums;
  int32_t input_min_exponent;

  constexpr int32_t sum_min_exponent() const { return half_sums ? -14 : -126; }
  // Clears the fraction bits that a float32 sum does not keep.
  constexpr uint32_t sum_mask() const { return ~0U << std::max(23 - fraction_bits, 0); }
};

// The definition, for any values. `w` has a stride of kPanelWidth. Vector kernels fall back on it.
float exact_step(const TensorCoreStep& step, const float* x, const float* w, int64_t count,
                 float c);

struct TensorCoreArgs {
  PanelArgs panels;  // its x holds rounded inputs, and its chunks are whole steps
  Dtype storage;
  TensorCoreStep step;
  int16_t* x_exponents;  // scratch, laid out like x
};

}  // namespace fakelowp
