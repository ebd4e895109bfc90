// From a float weight to integers and scales. How they are laid out is for format/ to say.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "base/matrix.h"
#include "runtime/threads.h"

namespace fakelowp {

// A float weight, or an int8 or uint8 one with its scales and zero points: one, or one per output.
struct WeightSource {
  Input values;
  std::optional<std::span<const float>> scales = std::nullopt;
  std::optional<std::span<const int64_t>> zero_points = std::nullopt;
};

// The weight is (values - zero_points) * scales, with one row of `values` per output.
struct QuantizedWeight {
  QuantizedWeight(int64_t outputs, int64_t inputs);

  int8_t* row(int64_t output) { return values.data() + output * inputs; }
  const int8_t* row(int64_t output) const { return values.data() + output * inputs; }
  bool asymmetric() const;
  // The largest sum of |value - zero point| over a row, which bounds every dot product.
  uint32_t largest_row_norm(const Threads& threads) const;
  void dequantize(Range rows, float* weight) const;

  int64_t outputs;
  int64_t inputs;
  std::vector<int8_t> values;
  std::vector<float> scales;
  std::vector<int32_t> zero_points;
};

QuantizedWeight quantize(const Threads& threads, const WeightSource& source);

}  // namespace fakelowp
