#include "format/rotated.h"

#include "base/wide_vectors.h"
#include "format/int8.h"
#include "quant/int4.h"
#include "quant/rotation.h"
#include "runtime/partition.h"
#include "runtime/scratch.h"

namespace fakelowp {
namespace {

static_assert(kShortestRun == kBandDepth, "the kernels take whole bands");

void put_codes(std::span<const int8_t> row, int64_t n, uint8_t* panel) {
  const auto code = [&](int64_t k) { return nearest_code(static_cast<float>(row[k])); };
  for (int64_t k = 0; k < std::ssize(row); k += 2 * kQuad) {
    uint8_t* bytes = panel + panel_offset(k / 2, n);
    for (int64_t i = 0; i < kQuad; ++i) bytes[i] = code(k + i) | code(k + kQuad + i) << 4;
  }
}

void take_codes(const uint8_t* panel, int64_t n, std::span<int8_t> row) {
  for (int64_t k = 0; k < std::ssize(row); k += 2 * kQuad) {
    const uint8_t* bytes = panel + panel_offset(k / 2, n);
    for (int64_t i = 0; i < kQuad; ++i) {
      row[k + i] = kInt4Values[bytes[i] & 0xF];
      row[k + kQuad + i] = kInt4Values[bytes[i] >> 4];
    }
  }
}

void put_floats(std::span<const float> values, UnalignedArray<float> section) {
  for (int64_t i = 0; i < std::ssize(values); ++i) section.set(i, values[i]);
}

Header header_for(const Threads& threads, PackedKind kind, int64_t inputs,
                  std::span<const float> factors, const QuantizedWeight& integers) {
  Header header = make_header(kind, integers.outputs, inputs);
  const int64_t taps = factors.empty() ? 1 : integers.inputs / std::ssize(factors);
  write(header.fields.data(), RotatedFields{integers.largest_row_norm(threads),
                                            largest_octet_square(threads, integers),
                                            static_cast<uint32_t>(taps - 1),
                                            {}});
  return header;
}

void fill(const Threads& threads, std::span<const float> factors, const QuantizedWeight& integers,
          const RotatedWeight& target) {
  target.tables.store_scales(integers);
  put_floats(factors, target.factors);
  const auto cycles = static_cast<double>(target.depth);
  run_ranges(threads, target.outputs, kPanelWidth, cycles, [&](Range outputs) {
    for (int64_t output = outputs.begin; output < outputs.end; ++output) {
      const std::span row(integers.row(output), target.depth);
      if (target.is_int4) {
        put_codes(row, output % kPanelWidth, target.panel(output / kPanelWidth));
      } else {
        put_row(row, output % kPanelWidth, target.panel(output / kPanelWidth));
      }
      target.tables.add_to_sums(output, row);
    }
  });
}

}  // namespace

RotatedWeight::RotatedWeight(const Header& header, Packed packed)
    : fields(header.fields_as<RotatedFields>()),
      is_int4(header.kind == PackedKind::kInt4),
      is_centered(header.kind == PackedKind::kCentered),
      outputs(header.outputs),
      inputs(header.inputs),
      taps(int64_t{fields.further_taps} + 1),
      depth(taps * round_up(inputs / taps, kShortestRun)) {
  check_field(taps == 1 || (header.kind == PackedKind::kRotated && inputs > 0 &&
                            inputs % taps == 0 && depth <= kMaxFeatures),
              "taps");
  check_field(fields.reserved == RotatedFields{}.reserved, "reserved bytes");
  Sections sections(packed);
  tables = OutputTables(sections, outputs, false);
  if (is_centered) {
    projections = sections.take<float>({outputs + kPanelWidth});
    coefficients = sections.take<float>({outputs});
    direction = sections.take<float>({depth});
    common_row = sections.take<float>({depth});
  }
  factors = sections.take<float>({tap_depth()});
  values = sections.take<int8_t>({panels(), panel_bytes()});
  size = sections.size();
}

RotatedWeight RotatedWeight::part(Range some) const {
  RotatedWeight view = *this;
  view.outputs = some.size();
  view.tables = tables.from(some.begin);
  view.projections = projections.from(some.begin);
  view.coefficients = coefficients.from(some.begin);
  view.values = values.from(some.begin / kPanelWidth * panel_bytes());
  return view;
}

void RotatedWeight::check_has_one_tap() const {
  require(taps == 1, "packed has ", taps, " taps, so only a convolution can use it");
}

Properties RotatedWeight::describe() const {
  if (taps > 1) return {{"taps", taps}};
  if (is_int4) return {};  // a blocking counts whole bytes
  Properties properties = {
      {"blocking", std::vector<int64_t>{std::max(depth, kBandDepth), kPanelWidth, kQuad}}};
  if (is_centered) properties.push_back({"centered", true});
  return properties;
}

void RotatedWeight::unpack_row(int64_t output, float* row) const {
  Scratch scratch;
  const std::span integers(scratch.take<int8_t>(depth), depth);
  if (is_int4) {
    take_codes(panel(output / kPanelWidth), output % kPanelWidth, integers);
  } else {
    take_row(panel(output / kPanelWidth), output % kPanelWidth, integers);
  }
  for (int64_t tap = 0; tap < taps; ++tap) {
    unrotate(integers.subspan(tap * tap_depth(), tap_depth()), tables.scales[output], factors.bytes,
             inputs / taps, row + tap * (inputs / taps));
  }
  if (!is_centered) return;
  on_wide_vectors([row, count = inputs, coefficient = coefficients[output], common = common_row] {
    for (int64_t k = 0; k < count; ++k) row[k] += coefficient * common[k];
  });
}

void RotatedWeight::unpack(float* weight) const {
  for (int64_t output = 0; output < outputs; ++output) unpack_row(output, weight + output * inputs);
}

RotatedWeight open_rotated(Packed packed, PackedKind kind) {
  return open_weight<RotatedWeight>(packed, read_header(packed, kind));
}

RotatedWeight open_rotated(Packed packed) {
  const PackedKind kind = read_header(packed).kind;
  require(kind != PackedKind::kCentered,
          "packed keeps a common row apart, so only rotated_int8_linear can multiply by it; pack "
          "the weight with center=False");
  return open_rotated(packed, kind == PackedKind::kInt4 ? kind : PackedKind::kRotated);
}

void pack_rotated(const Threads& threads, PackedKind kind, int64_t inputs,
                  std::span<const float> factors, const QuantizedWeight& integers,
                  const Allocator& allocator) {
  pack_weight<RotatedWeight>(
      allocator, header_for(threads, kind, inputs, factors, integers),
      [&](const RotatedWeight& target) { fill(threads, factors, integers, target); });
}

void pack_centered(const Threads& threads, int64_t inputs, std::span<const float> factors,
                   const CenteredWeight& weight, const Allocator& allocator) {
  const Header header =
      header_for(threads, PackedKind::kCentered, inputs, factors, weight.integers);
  pack_weight<RotatedWeight>(allocator, header, [&](const RotatedWeight& target) {
    fill(threads, factors, weight.integers, target);
    put_floats(weight.projections, target.projections);
    put_floats(weight.coefficients, target.coefficients);
    put_floats(weight.direction, target.direction);
    put_floats(weight.common_row, target.common_row);
  });
}

}  // namespace fakelowp
