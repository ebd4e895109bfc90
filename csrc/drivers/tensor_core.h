#pragma once

#include <string_view>

#include "base/input_format.h"
#include "base/matrix.h"
#include "drivers/cpu.h"
#include "drivers/epilogue.h"
#include "drivers/panel_product.h"
#include "kernels/tensor_core_step.h"

namespace fakelowp {

struct TensorCore {
  InputFormat inputs;
  TensorCoreStep step;
  int64_t promote;
};

// Refuses a combination that the table of GPUs lacks, and lists those that it has.
TensorCore find_tensor_core(std::string_view gpu, InputFormat inputs, bool half_sums,
                            int64_t promote);

struct TensorCoreCall {
  Input x;
  Input c = {};  // where the sums start
  Epilogue epilogue;
};

// With a packed fp8 weight, rows of x are scaled as its own were.
void tensor_core_linear(const Cpu& cpu, const TensorCore& core, const PanelSource& weight,
                        const TensorCoreCall& call);

}  // namespace fakelowp
