#include "quant/weights.h"

#include <cmath>
#include <limits>

#include "base/error.h"
#include "base/float_environment.h"
#include "base/narrow_float.h"
#include "base/wide_vectors.h"
#include "quant/float_rows.h"
#include "runtime/partition.h"

namespace fakelowp {
namespace {

// Not finite if the row is not.
float scale_of(std::span<const float> row) {
  const float largest = float_of(largest_magnitude_bits(row.data(), std::ssize(row)));
  if (largest == 0) return 1;
  return std::max(largest / 127, std::numeric_limits<float>::denorm_min());
}

void quantize_floats(const Threads& threads, const Input& source, QuantizedWeight& weight) {
  for_each_row(threads, source, [&](int64_t output, std::span<const float> row) {
    const float scale = weight.scales[output] = scale_of(row);
    if (!std::isfinite(scale)) return;
    int8_t* values = weight.row(output);
    for (const float value : row) {
      // Only a subnormal scale is coarse enough to need the clamp.
      const auto level = static_cast<int16_t>(round_to_integer(value / scale));
      *values++ = static_cast<int8_t>(std::clamp<int16_t>(level, -127, 127));
    }
  });
  // Afterwards, so that the error names the first bad row whichever thread met one first.
  for (int64_t output = 0; output < weight.outputs; ++output) {
    require(std::isfinite(weight.scales[output]), "weight holds NaN or inf in row ", output,
            ", which int8 cannot represent");
  }
}

template <typename T>
T value_for(int64_t output, const std::optional<std::span<const T>>& values, T fallback) {
  return values ? (*values)[values->size() == 1 ? 0 : output] : fallback;
}

template <typename T>
void check_count(const char* name, const std::optional<std::span<const T>>& values,
                 int64_t outputs) {
  if (!values) return;
  require(values->size() == 1 || std::ssize(*values) == outputs, name, " has ", values->size(),
          " values, expected 1 or one per output (", outputs, ")");
}

void adopt_integers(const Threads& threads, const WeightSource& source, QuantizedWeight& weight) {
  check_count("scale", source.scales, weight.outputs);
  check_count("zero_point", source.zero_points, weight.outputs);
  const int shift = source.values.dtype == Dtype::kUInt8 ? 128 : 0;
  for (int64_t output = 0; output < weight.outputs; ++output) {
    const float scale = value_for(output, source.scales, 1.0F);
    const int64_t zero_point = value_for(output, source.zero_points, int64_t{0});
    require(is_positive_and_finite(scale), "scale is ", scale, " for output ", output,
            ", expected a positive finite number");
    require(zero_point >= shift - 128 && zero_point <= shift + 127, "zero_point is ", zero_point,
            " for output ", output, ", expected ", shift - 128, " to ", shift + 127, " for ",
            name_of(source.values.dtype), " weights");
    weight.scales[output] = scale;
    weight.zero_points[output] = static_cast<int32_t>(zero_point - shift);
  }
  for_each_row(threads, source.values, [&](int64_t output, std::span<const float> row) {
    int8_t* values = weight.row(output);
    for (const float value : row) *values++ = static_cast<int8_t>(static_cast<int>(value) - shift);
  });
}

}  // namespace

QuantizedWeight::QuantizedWeight(int64_t outputs, int64_t inputs)
    : outputs(outputs),
      inputs(inputs),
      values(outputs * inputs),
      scales(outputs),
      zero_points(outputs) {}

bool QuantizedWeight::asymmetric() const {
  return std::any_of(zero_points.begin(), zero_points.end(),
                     [](int32_t zero) { return zero != 0; });
}

uint32_t QuantizedWeight::largest_row_norm(const Threads& threads) const {
  std::vector<uint32_t> norms(outputs);
  run_ranges(threads, outputs, 1, static_cast<double>(inputs) / 2, [&](Range part) {
    for (int64_t output = part.begin; output < part.end; ++output) {
      norms[output] = on_wide_vectors([&] {
        // Not as a difference of unsigned bytes, which is faster: GCC 12 for Arm gets that wrong.
        const int32_t zero = zero_points[output];
        uint32_t norm = 0;
        for (const int8_t value : std::span(row(output), inputs)) norm += std::abs(value - zero);
        return norm;
      });
    }
  });
  return norms.empty() ? 0 : *std::max_element(norms.begin(), norms.end());
}

void QuantizedWeight::dequantize(Range rows, float* weight) const {
  for (int64_t output = rows.begin; output < rows.end; ++output) {
    const auto zero_point = static_cast<float>(zero_points[output]);
    const float scale = scales[output];
    for (const int8_t value : std::span(row(output), inputs)) {
      *weight++ = (static_cast<float>(value) - zero_point) * scale;
    }
  }
}

QuantizedWeight quantize(const Threads& threads, const WeightSource& source) {
  const IeeeArithmetic ieee;
  QuantizedWeight weight(source.values.rows, source.values.columns);
  if (is_floating(source.values.dtype)) {
    require(!source.scales && !source.zero_points,
            "scale and zero_point describe an int8 or uint8 weight, but weight is ",
            name_of(source.values.dtype));
    quantize_floats(threads, source.values, weight);
  } else {
    adopt_integers(threads, source, weight);
  }
  return weight;
}

}  // namespace fakelowp
