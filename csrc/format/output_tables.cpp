#include "format/output_tables.h"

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
