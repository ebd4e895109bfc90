#pragma once

#include "base/matrix.h"
#include "format/panels.h"
#include "linear/runtime.h"

namespace fakelowp {

struct Fp16Options {
  bool half_sums = true;
  int64_t chunk = 128;
  bool bias_first = false;
  bool relu = false;
};

void fp16_linear(const Runtime& runtime, const PanelWeight& weight, const Input& x, const Input& bias,
                 const Fp16Options& options, const Output& y);

}  // namespace fakelowp
