#include "format/output_tables.h"

#include "base/wide_vectors.h"
namespace fakelowp {

OutputTables::OutputTables(Sections& sections, int64_t outputs, bool asymmetric)
    : scales(sections.take<float>({outputs + kPanelWidth})),
      sums(sections.take<int32_t>({outputs + kPanelWidth})),
      negative_sums(sections.take<int32_t>({outputs + kPanelWidth})) {
  if (asymmetric) zero_points = sections.take<int32_t>({outputs + kPanelWidth});
}

OutputTables OutputTables::from(int64_t output) const {
  OutputTables rest;
  rest.scales = scales.from(output);
  rest.sums = sums.from(output);
  rest.negative_sums = negative_sums.from(output);
  rest.zero_points = zero_points.from(output);
  return rest;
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
  constexpr int64_t kInt16Run =
      256;  // so many values cannot overflow narrow sums, which are quicker
  int32_t sum = sums[output];
  int32_t negative_sum = negative_sums[output];
  on_wide_vectors([&] {
    for (const Range run : Pieces{{0, std::ssize(values)}, kInt16Run}) {
      int16_t all = 0;
      int16_t negatives = 0;
      for (const int8_t value : values.subspan(run.begin, run.size())) {
        all = static_cast<int16_t>(all + value);
        negatives = static_cast<int16_t>(negatives + std::min<int8_t>(value, 0));
      }
      sum += all;
      negative_sum += negatives;
    }
  });
  sums.set(output, sum);
  negative_sums.set(output, negative_sum);
}

}  // namespace fakelowp
