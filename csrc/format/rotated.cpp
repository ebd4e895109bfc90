#include "format/rotated.h"

#include "format/int8.h"
#include "quant/rotation.h"
#include "runtime/partition.h"
#include "runtime/scratch.h"

namespace fakelowp {

static_assert(kShortestRun == kBandDepth, "the kernels take whole bands");

RotatedWeight::RotatedWeight(const Header& header, Packed packed)
    : fields(header.fields_as<RotatedFields>()),
      outputs(header.outputs),
      inputs(header.inputs),
      depth(round_up(inputs, kShortestRun)) {
  check_field(fields.reserved == RotatedFields{}.reserved, "reserved bytes");
  Sections sections(packed);
  tables = OutputTables(sections, outputs, false);
  factors = sections.take<float>({depth});
  values = sections.take<int8_t>({panels(), depth, kPanelWidth});
  size = sections.size();
}

Properties RotatedWeight::describe() const {
  return {{"blocking", std::vector<int64_t>{std::max(depth, kBandDepth), kPanelWidth, kQuad}}};
}

void RotatedWeight::unpack_row(int64_t output, float* row) const {
  Scratch scratch;
  const std::span integers(scratch.take<int8_t>(depth), depth);
  take_row(panel(output / kPanelWidth), output % kPanelWidth, integers);
  unrotate(integers, tables.scales[output], factors.bytes, inputs, row);
}

void RotatedWeight::unpack(float* weight) const {
  for (int64_t output = 0; output < outputs; ++output) unpack_row(output, weight + output * inputs);
}

RotatedWeight open_rotated(Packed packed) {
  return open_weight<RotatedWeight>(packed, read_header(packed, PackedKind::kRotated));
}

void pack_rotated(const Threads& threads, const Input& weight, std::span<const float> factors,
                  const Allocator& allocator) {
  Header header = make_header(PackedKind::kRotated, weight.rows, weight.columns);
  const std::vector<float> own =
      factors.empty() ? factors_for(threads, weight) : std::vector<float>();
  if (factors.empty()) factors = own;
  const RotatedIntegers rotated = quantize_rotated(threads, weight, factors);
  const QuantizedWeight& integers = rotated.weight;
  write(header.fields.data(),
        RotatedFields{integers.largest_row_norm(threads), rotated.largest_octet_square, {}});
  pack_weight<RotatedWeight>(allocator, header, [&](const RotatedWeight& target) {
    target.tables.store_scales(integers);
    for (int64_t k = 0; k < target.depth; ++k) target.factors.set(k, factors[k]);
    const auto cycles = static_cast<double>(target.depth);
    run_ranges(threads, target.outputs, kPanelWidth, cycles, [&](Range outputs) {
      for (int64_t output = outputs.begin; output < outputs.end; ++output) {
        const std::span row(integers.row(output), target.depth);
        put_row(row, output % kPanelWidth, target.panel(output / kPanelWidth));
        target.tables.add_to_sums(output, row);
      }
    });
  });
}

}  // namespace fakelowp
