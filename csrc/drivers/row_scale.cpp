#include "drivers/row_scale.h"

#include <algorithm>
#include <cmath>

#include "base/narrow_float.h"

namespace fakelowp {
namespace {

// Leaves room for a band's rounding, so that level * step + offset stays inside int16.
constexpr float kGroupPeak = 32000;
constexpr float kInt16Peak = INT16_MAX;

}  // namespace

Magnitude magnitude_of(RowExtent extent) {
  const float largest = std::max(-extent.low, extent.high);
  const uint32_t exponent = std::clamp(bits_of(largest) >> 23 & 0xFF, 1U, 253U);
  return {float_of(exponent << 23), float_of((254 - exponent) << 23)};
}

RowScale scale_for(RowExtent extent, Activations activations) {
  if (!extent.is_finite()) return {{}, 0, NAN};
  const float largest = std::max(-extent.low, extent.high);
  if (largest == 0) return {{1, 0, 0}, 0, 1};
  const auto [magnitude, normalizer] = magnitude_of(extent);
  if (activations == Activations::kRow) {
    const float span = extent.high * normalizer - extent.low * normalizer;
    const float gain = UINT8_MAX / span;
    const auto zero_point = static_cast<int32_t>(round_to_integer(-extent.low * normalizer * gain));
    return {{normalizer, gain, zero_point}, span / UINT8_MAX, magnitude};
  }
  const float peak = activations == Activations::kGroup ? kGroupPeak : kInt16Peak;
  return {{normalizer, peak / (largest * normalizer), 0}, largest * normalizer / peak, magnitude};
}

RowScale rotated_scale_for(RowExtent extent, Magnitude unrotated) {
  // The rotated row was near 1 already, so its own magnitude can join the scale.
  const RowScale own = scale_for(extent, Activations::kRow);
  return {own.quantizer, own.scale * own.magnitude, unrotated.value};
}

}  // namespace fakelowp
