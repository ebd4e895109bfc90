#include "format/rotated.h"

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

}  // namespace

RotatedWeight::RotatedWeight(const Header& header, Packed packed)
    : fields(header.fields_as<RotatedFields>()),
      is_int4(header.kind == PackedKind::kInt4),
      outputs(header.outputs),
      inputs(header.inputs),
      taps(int64_t{fields.further_taps} + 1),
      depth(taps * round_up(inputs / taps, kShortestRun)) {
  check_field(taps == 1 || (!is_int4 && inputs > 0 && inputs % taps == 0 && depth <= kMaxFeatures),
              "taps");
  check_field(fields.reserved == RotatedFields{}.reserved, "reserved bytes");
  Sections sections(packed);
  tables = OutputTables(sections, outputs, false);
  factors = sections.take<float>({tap_depth()});
  values = sections.take<int8_t>({panels(), panel_bytes()});
  size = sections.size();
}

RotatedWeight RotatedWeight::part(Range some) const {
  RotatedWeight view = *this;
  view.outputs = some.size();
  view.tables = tables.from(some.begin);
  view.values = values.from(some.begin / kPanelWidth * panel_bytes());
  return view;
}

void RotatedWeight::check_has_one_tap() const {
  require(taps == 1, "packed has ", taps, " taps, so only a convolution can use it");
}

Properties RotatedWeight::describe() const {
  if (taps > 1) return {{"taps", taps}};
  if (is_int4) return {};  // a blocking counts whole bytes
  return {{"blocking", std::vector<int64_t>{std::max(depth, kBandDepth), kPanelWidth, kQuad}}};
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
}

void RotatedWeight::unpack(float* weight) const {
  for (int64_t output = 0; output < outputs; ++output) unpack_row(output, weight + output * inputs);
}

RotatedWeight open_rotated(Packed packed, PackedKind kind) {
  return open_weight<RotatedWeight>(packed, read_header(packed, kind));
}

RotatedWeight open_rotated(Packed packed) {
  const bool is_int4 = read_header(packed).kind == PackedKind::kInt4;
  return open_rotated(packed, is_int4 ? PackedKind::kInt4 : PackedKind::kRotated);
}

void pack_rotated(const Threads& threads, PackedKind kind, int64_t inputs,
                  std::span<const float> factors, const QuantizedWeight& integers,
                  const Allocator& allocator) {
  Header header = make_header(kind, integers.outputs, inputs);
  const int64_t taps = factors.empty() ? 1 : integers.inputs / std::ssize(factors);
  write(header.fields.data(), RotatedFields{integers.largest_row_norm(threads),
                                            largest_octet_square(threads, integers),
                                            static_cast<uint32_t>(taps - 1),
                                            {}});
  pack_weight<RotatedWeight>(allocator, header, [&](const RotatedWeight& target) {
    target.tables.store_scales(integers);
    for (int64_t k = 0; k < target.tap_depth(); ++k) target.factors.set(k, factors[k]);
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
  });
}

}  // namespace fakelowp
