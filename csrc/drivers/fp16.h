#pragma once

#include "drivers/panel_product.h"

namespace fakelowp {

struct Fp16Options {
  bool half_sums = true;
  int64_t chunk = 128;
  bool bias_first = false;
  bool clamp = true;  // a packed weight's own must be passed on
  bool clamp_result = false;
  bool relu = false;
};

void fp16_linear(const Runtime& runtime, const PanelSource& weight, const Input& x,
                 const Input& bias, const Fp16Options& options, const Output& y);

}  // namespace fakelowp
