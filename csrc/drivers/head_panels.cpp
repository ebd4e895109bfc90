#include "drivers/head_panels.h"

#include <algorithm>

#include "format/header.h"

namespace fakelowp {
namespace {

constexpr int64_t kLineBytes = kPanelWidth * sizeof(float);

bool has_whole_lines(const Input& rows) {
  return rows.column_stride == 1 && rows.columns % kPanelWidth == 0;
}

PanelArgs product_of(Sheet<const float> x, Sheet<float> totals, bool fresh) {
  PanelArgs args{};
  args.x = x.data;
  args.x_stride = x.stride;
  args.line_bytes = kLineBytes;
  args.depth = x.columns;
  args.totals = totals;
  args.fresh = fresh;
  return args;
}

}  // namespace

HeadPanels::HeadPanels(const FloatingKernels& kernels, const Input& keys, const Input& values,
                       Range reach, bool is_reused, Scratch& scratch)
    : kernels_(kernels),
      keys_(keys),
      values_(values),
      is_reused_(is_reused),
      reads_values_in_place_(!is_reused && has_whole_lines(values) &&
                             values.dtype != Dtype::kFloat64),
      depth_(round_up(keys.columns, kPanelWidth)),
      capacity_(
          round_up(is_reused ? reach.size() : std::min(reach.size(), kKeysAtOnce), kPanelWidth)),
      first_(reach.begin),
      staging_(scratch.take<float>(kPanelWidth * depth_)),
      key_panels_(scratch.take<float>(capacity_ * depth_)),
      value_panels_(scratch.take<float>(capacity_ * round_up(values.columns, kPanelWidth))) {
  if (is_reused) {
    copy_keys(reach);
    copy_values(reach);
  }
}

void HeadPanels::copy_keys(Range keys) {
  first_ = keys.begin;
  const bool is_ready = keys_.dtype == Dtype::kFloat32 && has_whole_lines(keys_);
  for (const Range panel : Pieces{keys, kPanelWidth}) {
    Sheet<const float> rows{staging_, panel.size(), keys_.columns, depth_};
    if (is_ready) {
      rows.data = static_cast<const float*>(keys_.address(panel.begin, 0));
      rows.stride = keys_.row_stride;
    } else {
      read_floats(keys_, panel, {0, keys_.columns}, staging_, depth_);
    }
    kernels_.make_panel(rows, key_panels_ + (panel.begin - first_) * depth_);
  }
}

void HeadPanels::copy_values(Range keys) {
  first_ = keys.begin;
  for (const Range columns : Pieces{{0, values_.columns}, kPanelWidth}) {
    float* panel = value_panels_ + columns.begin * capacity_;
    if (columns.size() < kPanelWidth) std::fill_n(panel, keys.size() * kPanelWidth, 0.0F);
    read_floats(values_, keys, columns, panel, kPanelWidth);
  }
}

void HeadPanels::score(Sheet<const float> queries, Range keys, Sheet<float> scores) {
  if (!is_reused_) copy_keys(keys);
  PanelArgs args = product_of(queries, scores, true);
  args.weights = reinterpret_cast<const uint8_t*>(key_panels_ + (keys.begin - first_) * depth_);
  args.panel_bytes = depth_ * kLineBytes;
  kernels_.multiply_float32.run(args);
}

void HeadPanels::mix(Sheet<const float> weights, Range keys, Sheet<float> sums, bool is_first) {
  PanelArgs args = product_of(weights, sums, is_first);
  if (reads_values_in_place_) {
    args.weights = static_cast<const uint8_t*>(values_.address(keys.begin, 0));
    args.panel_bytes = kPanelWidth * size_of(values_.dtype);
    args.line_bytes = values_.row_stride * size_of(values_.dtype);
    return kernels_.multiply_floats(values_.dtype).run(args);
  }
  if (!is_reused_) copy_values(keys);
  args.weights =
      reinterpret_cast<const uint8_t*>(value_panels_ + (keys.begin - first_) * kPanelWidth);
  args.panel_bytes = capacity_ * kLineBytes;
  kernels_.multiply_float32.run(args);
}

}  // namespace fakelowp
