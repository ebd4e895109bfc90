#include "kernels/tensor_core_step.h"

#include <cmath>

#include "base/narrow_float.h"
#include "format/header.h"

namespace fakelowp {
namespace {

int32_t exponent_of(float value, int32_t least) { return std::max(std::ilogb(value), least); }

float truncate_to_float(double value) {
  const auto nearest = static_cast<float>(value);
  const bool too_large = std::abs(nearest) > std::abs(value) && std::abs(value) < 0x1p128;
  return float_of(bits_of(nearest) - (too_large ? 1 : 0));
}

}  // namespace

float exact_step(const TensorCoreStep& step, const float* x, const float* w, int64_t count,
                 float c) {
  double ieee_sum = c;
  for (int64_t k = 0; k < count; ++k) ieee_sum += double{x[k]} * w[k * kPanelWidth];
  if (!std::isfinite(ieee_sum)) return static_cast<float>(ieee_sum);

  int32_t largest = step.least_exponent;
  if (c != 0) largest = std::max(largest, exponent_of(c, step.sum_min_exponent()));
  for (int64_t k = 0; k < count; ++k) {
    const float weight = w[k * kPanelWidth];
    if (x[k] == 0 || weight == 0) continue;
    largest = std::max(largest, exponent_of(x[k], step.input_min_exponent) +
                                    exponent_of(weight, step.input_min_exponent));
  }

  const double unit = std::ldexp(1.0, largest - step.fraction_bits);
  auto units = static_cast<int64_t>(c / unit);
  for (int64_t k = 0; k < count; ++k)
    units += static_cast<int64_t>(double{x[k]} * w[k * kPanelWidth] / unit);
  const double sum = static_cast<double>(units) * unit;

  const float truncated = truncate_to_float(sum);
  if (!step.half_sums) return float_of(bits_of(truncated) & step.sum_mask());
  // An odd last bit stands for what was cut off, so that the second rounding is right.
  const bool inexact = truncated != sum && std::isfinite(truncated);
  return half_to_float(float_to_half(float_of(bits_of(truncated) | (inexact ? 1 : 0))));
}

}  // namespace fakelowp
