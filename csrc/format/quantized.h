// What the int8 and sparse formats share: the quantized weight, and its per-output tables.
#pragma once

#include <optional>
#include <span>
#include <vector>

#include "base/matrix.h"
#include "format/header.h"

namespace fakelowp {

// Kernels multiply this many consecutive k, a quad, into one 32-bit lane.
constexpr int64_t kQuad = 4;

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
  uint32_t largest_row_norm() const;
  void dequantize(float* weight) const;

  int64_t outputs;
  int64_t inputs;
  std::vector<int8_t> values;
  std::vector<float> scales;
  std::vector<int32_t> zero_points;
};

QuantizedWeight quantize(const WeightSource& source);

// Each table has a panel of slack, so that kernels load whole vectors at any output.
struct OutputTables {
  OutputTables() = default;
  OutputTables(Sections& sections, int64_t outputs, bool asymmetric);

  void store_scales(const QuantizedWeight& weight) const;
  void load_scales(QuantizedWeight& weight) const;
  // Counts `values` towards an output's sums.
  void add_to_sums(int64_t output, std::span<const int8_t> values) const;

  UnalignedArray<float> scales;
  UnalignedArray<int32_t> sums;           // of the stored values, for the input's zero point
  UnalignedArray<int32_t> negative_sums;  // of the negative ones; see ByteEncoding
  UnalignedArray<int32_t> zero_points;    // null when all are 0
};

}  // namespace fakelowp
