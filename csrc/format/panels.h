// Floating-point weights: panels of 16 outputs, each stored k after k.
#pragma once

#include "base/input_format.h"
#include "format/header.h"

namespace fakelowp {

struct PanelFields {
  Dtype storage;
  uint8_t clamp;       // for PackedKind::kFp16
  InputFormat inputs;  // for PackedKind::kTensorCore
  uint8_t padding;
  float largest;  // the largest magnitude, or infinity if a weight is NaN
  std::array<uint8_t, 24> reserved;
};

struct PanelWeight {
  PanelWeight(const Header& header, Packed packed);

  int64_t step_bytes() const { return kPanelWidth * size_of(fields.storage); }
  int64_t panel_bytes() const { return inputs * step_bytes(); }
  // Where the panel that starts at `output` holds input `k`.
  uint8_t* address(int64_t output, int64_t k) const {
    return values.address(output / kPanelWidth * panel_bytes() + k * step_bytes());
  }

  Properties describe() const;
  void unpack(float* weight) const;

  PackedKind kind;
  PanelFields fields;
  int64_t outputs;
  int64_t inputs;
  UnalignedArray<float> scales;  // of each output, for fp8 only
  UnalignedArray<uint8_t> values;
  int64_t size;
};

PanelWeight open_panels(Packed packed, PackedKind kind);

void pack_fp16(const Input& weight, bool clamp, const Allocator& allocator);
void pack_float(const Input& weight, Dtype storage, const Allocator& allocator);
void pack_tensor_core(const Input& weight, InputFormat inputs, const Allocator& allocator);

}  // namespace fakelowp
