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

void quantize_rows(const KernelSet& kernels, HeadKind kind, const Input& rows, uint8_t* target,
                   int64_t stride);

// Both results are contiguous, with a row for each position of each head.
void quantize_heads(const Cpu& cpu, HeadKind kind, const Heads& x, uint8_t* y);
void dequantize_heads(const Threads& threads, HeadKind kind, const Heads& x, const Output& y);

// One head's keys and values for the tiles. Many queries share panels of all the keys that they
// reach. A few queries get panels of each few keys as they come, which then stay in L1.
//
// Each range of keys starts at the kernels' `key_multiple`. Threads may work on ranges side by
// side.
class IntegerPanels {
 public:
  IntegerPanels(const KernelSet& kernels, const Input& keys, const Input& values, Range reach,
                bool is_reused, Scratch& scratch);

  void score(QuantizedHead queries, const float* factors, Range keys, Sheet<float> scores) const;
  // Of the keys that have been scored, from this one on.
  const float* value_scales(int64_t key) const { return value_scales_ + (key - first_); }
  // sums + totals = weights times the values of these keys. `totals` has the stride of `sums`, and
  // is used only if there are more than kKeysInNarrowSum.
  void mix(const uint8_t* weights, int64_t row_bytes, Range keys, Sheet<uint32_t> sums,
           double* totals) const;

 private:
  PairPanels room_for_keys(int64_t count, Scratch& scratch) const;
  PairPanels room_for_values(int64_t count, Scratch& scratch) const;
  void prepare(Range keys, PairPanels panels) const;
  QuantizedHead quantized_values(Range keys) const;

  const KernelSet& kernels_;
  Input keys_;
  Input values_;
  int64_t key_bytes_;
  int64_t value_bytes_;
  bool is_reused_;
  int64_t first_;  // the key at the start of each of the following
  float* key_scales_;
  float* value_scales_;
  uint8_t* value_rows_;  // unless they came quantized
  PairPanels key_panels_;
  PairPanels value_panels_;
};

}  // namespace fakelowp
