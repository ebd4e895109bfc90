#include "quant/int4.h"

#include <limits>

#include "quant/rotation.h"

namespace fakelowp {
namespace {

// The standard deviation of the bell for which the values were chosen.
constexpr double kBellWidth = 23.4;

struct Fit {
  double scale;
  double explained;  // the row's sum of squares, less that of its errors
};

// Rounds the row under a first guess, and finds the best scale for the values that this gives.
Fit fit_from(double guess, std::span<const double> row) {
  const double gain = 1 / guess;
  double products = 0;
  int64_t squares = 0;
  for (const double weight : row) {
    const int64_t value = int64_t{kInt4Values[nearest_code(weight * gain)]};
    products += weight * static_cast<double>(value);
    squares += value * value;
  }
  const double scale = products / static_cast<double>(squares);
  return {scale, scale * products};
}

}  // namespace

float int4_scale_of(std::span<const double> row) {
  double squares = 0;
  double largest = 0;
  for (const double weight : row) {
    squares += weight * weight;
    largest = std::max(largest, std::abs(weight));
  }
  if (largest == 0) return 0;
  const Fit bell = fit_from(std::sqrt(squares / static_cast<double>(row.size())) / kBellWidth, row);
  // This one suits a row of another shape, and gives a row that was unpacked its values again.
  const Fit peak = fit_from(largest / kInt4Values.back(), row);
  using Limits = std::numeric_limits<float>;
  const double scale = peak.explained > bell.explained ? peak.scale : bell.scale;
  return static_cast<float>(std::clamp<double>(scale, Limits::denorm_min(), Limits::max()));
}

QuantizedWeight quantize_int4(const Threads& threads, const Input& weight,
                              std::span<const float> factors) {
  QuantizedWeight quantized(weight.rows, std::ssize(factors));
  for_each_rotated_row(threads, weight, factors, [&](int64_t output, std::span<const double> row) {
    const float scale = quantized.scales[output] = int4_scale_of(row);
    const double gain = scale > 0 ? 1.0 / scale : 0;
    std::ranges::transform(row, quantized.row(output), [gain](double value) {
      return kInt4Values[nearest_code(value * gain)];
    });
  });
  return quantized;
}

}  // namespace fakelowp
