#include "drivers/quantized_heads.h"

#include <algorithm>

#include "drivers/head_panels.h"
#include "format/header.h"
#include "format/int8.h"
#include "runtime/partition.h"

namespace fakelowp {
namespace {

// A panel of so many values stays in L1.
constexpr int64_t kKeysInOnePass = 2 * kKeysAtOnce;
static_assert(kKeysInNarrowSum % kKeysInOnePass == 0);

bool is_quantized(const Input& rows) { return rows.dtype == Dtype::kUInt8; }

QuantizedHead as_quantized(const Input& rows) {
  return {static_cast<const uint8_t*>(rows.data), rows.rows, rows.columns, rows.row_stride};
}

MatrixView<const float> as_floats(const Input& rows) {
  return {static_cast<const float*>(rows.data), rows.rows, rows.columns, rows.row_stride};
}

// For whole panels of keys. The spare keys are hidden, but their scales are read, and what the
// memory held before could be subnormal, and so slow to multiply by.
float* room_for_scales(int64_t keys, Scratch& scratch) {
  const int64_t padded = round_up(keys, kPanelWidth);
  auto* scales = scratch.take<float>(padded);
  std::fill(scales + keys, scales + padded, 0.0F);
  return scales;
}

// Calls `run(rows, first)` on pieces of all heads. `first` counts the rows before the piece.
template <typename Run>
void for_each_piece(const Threads& threads, const Heads& x, const Run& run) {
  const int64_t positions = x.first.rows;
  const auto cycles = static_cast<double>(x.first.columns + 30);
  run_ranges(threads, x.sequences * x.count * positions, 1, cycles, [&](Range share) {
    for (int64_t first = share.begin; first < share.end;) {
      const int64_t head = first / positions;
      const Range rows = share.minus(head * positions).clipped_to({0, positions});
      run(x.of(head / x.count, head % x.count).part(rows), first);
      first += rows.size();
    }
  });
}

}  // namespace

void quantize_rows(const KernelSet& kernels, HeadKind kind, const Input& rows, uint8_t* target,
                   int64_t stride) {
  const auto quantize = kernels.attention.quantize[static_cast<int>(kind)];
  const int64_t bytes = row_bytes(kind, rows.columns);
  if (rows.has_float_rows()) return quantize(as_floats(rows), {target, rows.rows, bytes, stride});
  Scratch scratch;
  const int64_t padded = round_up(rows.columns, kPanelWidth);
  auto* floats = scratch.take<float>(kPanelWidth * padded);
  for (const Range piece : Pieces{{0, rows.rows}, kPanelWidth}) {
    const MatrixView<float> staging{floats, piece.size(), rows.columns, padded};
    read_head_rows(kernels.floating, rows.part(piece), 1, staging);
    quantize(staging, {target + piece.begin * stride, piece.size(), bytes, stride});
  }
}

void quantize_heads(const Cpu& cpu, HeadKind kind, const Heads& x, uint8_t* y) {
  const int64_t bytes = row_bytes(kind, x.first.columns);
  for_each_piece(cpu.threads, x, [&](const Input& rows, int64_t first) {
    quantize_rows(cpu.kernels, kind, rows, y + first * bytes, bytes);
  });
}

void dequantize_heads(const Threads& threads, HeadKind kind, const Heads& x, const Output& y) {
  for_each_piece(threads, x, [&](const Input& piece, int64_t first) {
    Scratch scratch;
    auto* floats = scratch.take<float>(y.columns);
    const QuantizedHead rows = as_quantized(piece);
    for (int64_t row = 0; row < rows.rows; ++row) {
      const uint8_t* codes = rows.row(row);
      const float scale = scale_of(rows, row);
      for (int64_t k = 0; k < y.columns; ++k) {
        const int code =
            kind == HeadKind::kKeys ? read<int16_t>(codes + 2 * k) : codes[k] - kValueOffset;
        floats[k] = static_cast<float>(code) * scale;
      }
      write_floats(floats, 0, {first + row, first + row + 1}, {0, y.columns}, y);
    }
  });
}

IntegerHead::IntegerHead(const KernelSet& kernels, const Input& keys, const Input& values,
                         Range reach, bool has_panels, Scratch& scratch)
    : kernels_(kernels),
      keys_(keys),
      values_(values),
      key_bytes_(is_quantized(keys) ? keys.columns : key_row_bytes(keys.columns)),
      value_bytes_(value_row_bytes(value_features(values))),
      has_panels_(has_panels),
      first_(reach.begin),
      value_scales_(room_for_scales(reach.size(), scratch)),
      value_rows_(scratch.take<uint8_t>(is_quantized(values) ? 0 : reach.size() * value_bytes_)) {
  if (has_panels) make_panels(reach, scratch);
}

void IntegerHead::make_panels(Range reach, Scratch& scratch) {
  const int64_t padded = round_up(reach.size(), kPanelWidth);
  const auto room_for = [&](int64_t columns, int64_t lines) {
    const int64_t stride = spread_stride(lines * kPanelWidth);
    return PairPanels{scratch.take<uint32_t>(ceil_div(columns, kPanelWidth) * stride), stride};
  };
  key_scales_ = room_for_scales(reach.size(), scratch);
  key_panels_ = room_for(reach.size(), std::max(key_bytes_ / 4 - 1, kPanelWidth));
  value_panels_ = room_for(value_features(values_), padded / 2);
  for (const Range piece : Pieces{reach, kKeysAtOnce}) {
    const int64_t place = piece.begin - first_;
    make_key_panels(piece, key_panels_.from_panel(place / kPanelWidth), key_scales_ + place);
    make_value_panels(piece, value_panels_.from_line(place / 2), value_scales_ + place);
  }
}

void IntegerHead::make_key_panels(Range keys, PairPanels panels, float* scales) const {
  const AttentionKernels& kernels = kernels_.attention;
  if (keys_.has_float_rows() && keys_.columns % kBandDepth == 0) {
    return kernels.quantize_key_panels(as_floats(keys_.part(keys)), panels, scales);
  }
  Scratch scratch;
  kernels.make_key_panels(quantized_keys(keys, scratch), panels, scales);
}

void IntegerHead::make_value_panels(Range keys, PairPanels panels, float* scales) const {
  const AttentionKernels& kernels = kernels_.attention;
  if (values_.has_float_rows() && values_.columns % kPanelWidth == 0) {
    return kernels.quantize_value_panels(as_floats(values_.part(keys)), panels, scales);
  }
  quantize_values(keys);
  const QuantizedHead values = quantized_values(keys);
  for (int64_t i = 0; i < values.rows; ++i) scales[i] = scale_of(values, i);
  kernels.make_value_panels(values, panels);
}

QuantizedHead IntegerHead::quantized_keys(Range keys, Scratch& scratch) const {
  if (is_quantized(keys_)) return as_quantized(keys_.part(keys));
  const MatrixView<uint8_t> codes = room_for_codes(keys.size(), keys_.columns, scratch);
  quantize_rows(kernels_, HeadKind::kKeys, keys_.part(keys), codes.data, codes.stride);
  return codes;
}

void IntegerHead::quantize_values(Range keys) const {
  if (is_quantized(values_)) return;
  quantize_rows(kernels_, HeadKind::kValues, values_.part(keys),
                value_rows_ + (keys.begin - first_) * value_bytes_, value_bytes_);
}

QuantizedHead IntegerHead::quantized_values(Range keys) const {
  if (is_quantized(values_)) return as_quantized(values_.part(keys));
  return {value_rows_ + (keys.begin - first_) * value_bytes_, keys.size(), value_bytes_,
          value_bytes_};
}

void IntegerHead::score(const QuantizedHead& queries, const float* factors, Range keys,
                        const MatrixView<float>& scores) const {
  if (has_panels_) {
    const int64_t place = keys.begin - first_;
    const PairProduct product{queries.data, queries.stride, key_bytes_ / 4 - 1,
                              key_panels_.from_panel(place / kPanelWidth)};
    return kernels_.attention.score({product, key_scales_ + place, factors, scores});
  }
  for (const Range piece : Pieces{keys, kKeysAtOnce}) {
    Scratch scratch;
    quantize_values(piece);
    kernels_.attention.score_in_place(
        {queries, factors, quantized_keys(piece, scratch), quantized_values(piece),
         value_scales_ + (piece.begin - first_), scores.part(piece.minus(keys.begin))});
  }
}

bool IntegerHead::mixes_in_one_pass(Range keys) const {
  return has_panels_ && keys.size() > 0 && keys.size() <= kKeysInOnePass &&
         value_features(values_) % kPanelWidth == 0;
}

PairProduct IntegerHead::product_with_values(const uint8_t* weights, int64_t row_bytes,
                                             Range keys) const {
  return {weights, row_bytes, ceil_div(keys.size(), 2),
          value_panels_.from_line((keys.begin - first_) / 2)};
}

void IntegerHead::mix(const uint8_t* weights, int64_t row_bytes, Range keys,
                      const MatrixView<uint32_t>& sums, double* totals) const {
  const AttentionKernels& kernels = kernels_.attention;
  if (keys.size() == 0) std::fill_n(sums.data, sums.rows * sums.stride, 0);
  if (keys.size() > kKeysInNarrowSum) std::fill_n(totals, sums.rows * sums.stride, 0.0);
  for (const Range piece : Pieces{keys, kKeysInOnePass}) {
    const int64_t done = piece.begin - keys.begin;
    const bool fresh = done % kKeysInNarrowSum == 0;
    if (fresh && done > 0) {
      kernels_.store.add_to_wide(sums, {totals, sums.rows, sums.columns, sums.stride});
    }
    if (has_panels_) {
      kernels.mix({product_with_values(weights + 2 * done, row_bytes, piece), sums, fresh});
    } else {
      if (fresh) std::fill_n(sums.data, sums.rows * sums.stride, 0);
      kernels.mix_in_place({weights + 2 * done, row_bytes, quantized_values(piece), sums});
    }
  }
}

}  // namespace fakelowp
