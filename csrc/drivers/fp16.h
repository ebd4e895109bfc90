#pragma once

#include "base/matrix.h"
#include "drivers/cpu.h"
#include "drivers/epilogue.h"
#include "drivers/panel_product.h"

namespace fakelowp {

struct Fp16Options {
  bool half_sums = true;
  int64_t chunk = 128;
  bool bias_first = false;
  bool clamp = true;  // a packed weight's own must be passed on
  bool clamp_result = false;
};

void fp16_linear(const Cpu& cpu, const PanelSource& weight, const Input& x,
                 const Fp16Options& options, const Epilogue& epilogue);

}  // namespace fakelowp
