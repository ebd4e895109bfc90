#include "format/quantized.h"

#include <cmath>
#include <limits>

#include "base/error.h"
#include "base/float_environment.h"
#include "base/narrow_float.h"

namespace fakelowp {
namespace {

// Calls `visit(output, row)` with each row as float32. Reading several rows at once keeps a
// transposed weight from missing the cache on every element.
template <typename Visit>
void for_each_row(const Input& weight, const Visit& visit) {
  std::vector<float> floats(std::min(weight.rows, kPanelWidth) * weight.columns);
  for (const Range rows : Pieces{{0, weight.rows}, kPanelWidth}) {
    read_floats(weight, rows, {0, weight.columns}, floats.data(), weight.columns);
    for (int64_t row = 0; row < rows.size(); ++row) {
      visit(rows.begin + row, std::span(floats).subspan(row * weight.columns, weight.columns));
    }
  }
}

float scale_of(int64_t output, std::span<const float> row) {
  const float largest = float_of(largest_magnitude_bits(row.data(), std::ssize(row)));
  require(std::isfinite(largest), "weight holds NaN or inf in row ", output,
          ", which int8 cannot represent");
  if (largest == 0) return 1;
  return std::max(largest / 127, std::numeric_limits<float>::denorm_min());
}

void quantize_floats(const Input& source, QuantizedWeight& weight) {
  for_each_row(source, [&](int64_t output, std::span<const float> row) {
    const float scale = weight.scales[output] = scale_of(output, row);
    int8_t* values = weight.row(output);
    for (const float value : row) {
      // Only a subnormal scale is coarse enough to need the clamp.
      const auto level = static_cast<int16_t>(round_to_integer(value / scale));
      *values++ = static_cast<int8_t>(std::clamp<int16_t>(level, -127, 127));
    }
  });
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

void adopt_integers(const WeightSource& source, QuantizedWeight& weight) {
  check_count("scale", source.scales, weight.outputs);
  check_count("zero_point", source.zero_points, weight.outputs);
  const int shift = source.values.dtype == Dtype::kUInt8 ? 128 : 0;
  for_each_row(source.values, [&](int64_t output, std::span<const float> row) {
    const float scale = value_for(output, source.scales, 1.0F);
    const int64_t zero_point = value_for(output, source.zero_points, int64_t{0});
    require(is_positive_and_finite(scale), "scale is ", scale, " for output ", output,
            ", expected a positive finite number");
    require(zero_point >= shift - 128 && zero_point <= shift + 127, "zero_point is ", zero_point,
            " for output ", output, ", expected ", shift - 128, " to ", shift + 127, " for ",
            name_of(source.values.dtype), " weights");
    weight.scales[output] = scale;
    weight.zero_points[output] = static_cast<int32_t>(zero_point - shift);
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

uint32_t QuantizedWeight::largest_row_norm() const {
  uint32_t largest = 0;
  for (int64_t output = 0; output < outputs; ++output) {
    uint32_t norm = 0;
    for (const int8_t value : std::span(row(output), inputs)) {
      norm += std::abs(value - zero_points[output]);
    }
    largest = std::max(largest, norm);
  }
  return largest;
}

void QuantizedWeight::dequantize(float* weight) const {
  for (int64_t output = 0; output < outputs; ++output) {
    const auto zero_point = static_cast<float>(zero_points[output]);
    const float scale = scales[output];
    for (const int8_t value : std::span(row(output), inputs)) {
      *weight++ = (static_cast<float>(value) - zero_point) * scale;
    }
  }
}

QuantizedWeight quantize(const WeightSource& source) {
  const IeeeArithmetic ieee;
  QuantizedWeight weight(source.values.rows, source.values.columns);
  if (is_floating(source.values.dtype)) {
    require(!source.scales && !source.zero_points,
            "scale and zero_point describe an int8 or uint8 weight, but weight is ",
            name_of(source.values.dtype));
    quantize_floats(source.values, weight);
  } else {
    adopt_integers(source, weight);
  }
  return weight;
}

OutputTables::OutputTables(Sections& sections, int64_t outputs, bool asymmetric)
    : scales(sections.take<float>({outputs + kPanelWidth})),
      sums(sections.take<int32_t>({outputs + kPanelWidth})),
      negative_sums(sections.take<int32_t>({outputs + kPanelWidth})) {
  if (asymmetric) zero_points = sections.take<int32_t>({outputs + kPanelWidth});
}

void OutputTables::store_scales(const QuantizedWeight& weight) const {
  for (int64_t output = 0; output < weight.outputs; ++output) {
    scales.set(output, weight.scales[output]);
    if (zero_points.bytes != nullptr) zero_points.set(output, weight.zero_points[output]);
  }
}

void OutputTables::load_scales(QuantizedWeight& weight) const {
  for (int64_t output = 0; output < weight.outputs; ++output) {
    weight.scales[output] = scales[output];
    if (zero_points.bytes != nullptr) weight.zero_points[output] = zero_points[output];
  }
}

void OutputTables::add_to_sums(int64_t output, std::span<const int8_t> values) const {
  int32_t sum = sums[output];
  int32_t negative_sum = negative_sums[output];
  for (const int8_t value : values) {
    sum += value;
    negative_sum += std::min<int16_t>(value, 0);
  }
  sums.set(output, sum);
  negative_sums.set(output, negative_sum);
}

}  // namespace fakelowp
