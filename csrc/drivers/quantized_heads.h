// Keys and values in the form that integer attention reads (see kernels/attention_arguments.h).
// An Input of uint8 holds rows that are quantized already.
#pragma once

#include "drivers/attention.h"
#include "runtime/scratch.h"

namespace fakelowp {

constexpr int64_t row_bytes(HeadKind kind, int64_t features) {
  return kind == HeadKind::kValues ? value_row_bytes(features) : key_row_bytes(features);
}

inline int64_t value_features(const Input& values) {
  return values.columns - (values.dtype == Dtype::kUInt8 ? kRowScaleBytes : 0);
}

// For queries or keys. Each row starts a cache line, so that no vector straddles two.
inline MatrixView<uint8_t> room_for_codes(int64_t rows, int64_t features, Scratch& scratch) {
  const int64_t bytes = key_row_bytes(features);
  const int64_t stride = round_up(bytes, 64);
  return {scratch.take<uint8_t>(rows * stride), rows, bytes, stride};
}

void quantize_rows(const KernelSet& kernels, HeadKind kind, const Input& rows, uint8_t* target,
                   int64_t stride);

// Both results are contiguous, with a row for each position of each head.
void quantize_heads(const Cpu& cpu, HeadKind kind, const Heads& x, uint8_t* y);
void dequantize_heads(const Threads& threads, HeadKind kind, const Heads& x, const Output& y);

// One head's keys and values for the two products. Many queries share panels of all the keys that
// they reach. A few queries read the rows where they lie.
//
// Each range of keys starts at a multiple of kPanelWidth, and its weights are 0 from its end up to
// the next one. Threads may work on ranges side by side.
class IntegerHead {
 public:
  IntegerHead(const KernelSet& kernels, const Input& keys, const Input& values, Range reach,
              bool has_panels, Scratch& scratch);

  void score(const QuantizedHead& queries, const float* factors, Range keys,
             const MatrixView<float>& scores) const;
  // Of the keys that have been scored, from this one on.
  const float* value_scales(int64_t key) const { return value_scales_ + (key - first_); }
  // sums + totals = weights times the values of these keys. `totals` has the stride of `sums`, and
  // is used only if there are more than kKeysInNarrowSum.
  void mix(const uint8_t* weights, int64_t row_bytes, Range keys, const MatrixView<uint32_t>& sums,
           double* totals) const;
  // Whether the tiles can sum these keys in one pass, and so store the results themselves.
  bool mixes_in_one_pass(Range keys) const;
  // The product of the weights with the values of these keys. It needs panels.
  PairProduct product_with_values(const uint8_t* weights, int64_t row_bytes, Range keys) const;

 private:
  void make_panels(Range reach, Scratch& scratch);
  void make_key_panels(Range keys, PairPanels panels, float* scales) const;
  void make_value_panels(Range keys, PairPanels panels, float* scales) const;
  QuantizedHead quantized_keys(Range keys, Scratch& scratch) const;
  // Values that came as floats are quantized once, and then kept for `quantized_values`.
  void quantize_values(Range keys) const;
  QuantizedHead quantized_values(Range keys) const;

  const KernelSet& kernels_;
  Input keys_;
  Input values_;
  int64_t key_bytes_;
  int64_t value_bytes_;
  bool has_panels_;
  int64_t first_;  // the key at the start of each of the following
  float* value_scales_;
  uint8_t* value_rows_;  // unless they came quantized
  float* key_scales_ = nullptr;
  PairPanels key_panels_ = {};
  PairPanels value_panels_ = {};
};

}  // namespace fakelowp
